#!/bin/bash
# sbatch [Slurm options] train.sbatch config.yaml [dotted.key=value ...]
#
# Five minutes before its time limit, the job saves a checkpoint and goes back into the queue.
# Submit it with dpar's Python first on PATH. Options given to sbatch replace those below.
#
#SBATCH --job-name=dpar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# scancel and preemption send SIGTERM. Outlive it, so that the ranks have time to save.
trap : TERM

# --kill-on-bad-exit would turn the ranks' 75 into a kill; --wait still ends those that outlive a
# dead rank. Some Slurm releases do not pass --cpus-per-task on to srun.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    --kill-on-bad-exit=0 --wait=30 python -m dpar.train "$@"
code=$?

# A cancelled job saves and exits with 75 too, and requeueing would bring it back.
if [ "$code" = 75 ] && [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
