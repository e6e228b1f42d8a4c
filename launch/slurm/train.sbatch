#!/bin/bash
# sbatch [Slurm options] train.sbatch config.yaml [dotted.key=value ...]
# sbatch [Slurm options] train.sbatch script.py [ARGUMENTS ...]
#
# Five minutes before its time limit, the job saves a checkpoint and goes back into the queue.
# After a crash, it resumes on the nodes that it has, up to DPAR_MAX_RESTARTS times (default: 3).
# Submit it with dpar's Python first on PATH, or with DPAR_APPTAINER_IMAGE set to an image's path.
# Options given to sbatch replace those below.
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

max_restarts=${DPAR_MAX_RESTARTS:-3}
if [[ ! $max_restarts =~ ^(0|[1-9][0-9]{0,8})$ ]]; then
    echo "dpar: DPAR_MAX_RESTARTS is '$max_restarts'. Set it to a whole number." >&2
    exit 2
fi

program=(-m dpar.train "$@")
if [[ ${1:-} == *.py ]]; then
    program=(-- "$@")
fi

python=(python) restarts_in_place=$max_restarts restarts_of_srun=0
if [ -n "${DPAR_APPTAINER_IMAGE:-}" ]; then
    if [ ! -e "$DPAR_APPTAINER_IMAGE" ]; then
        echo "dpar: there is no image at $DPAR_APPTAINER_IMAGE." \
            "Set DPAR_APPTAINER_IMAGE to a path that every node can read." >&2
        exit 2
    elif ! type -P apptainer >/dev/null; then
        echo "dpar: apptainer is not on PATH. Load its module before you submit the job." >&2
        exit 2
    fi
    # docker/apptainer.def says why. An image converted from Docker's does not set these.
    export MPIR_CVAR_CH4_CMA_ENABLE=0 UCX_POSIX_USE_PROC_LINK=n
    python=(apptainer exec --nv -- "$DPAR_APPTAINER_IMAGE" python)
    # dpar.run would need srun inside the container.
    restarts_in_place=0 restarts_of_srun=$max_restarts
fi

# --gpus-per-task hides each rank's GPU from its neighbours, and NCCL can then fail with "invalid
# device ordinal". Without these variables, every rank sees all the job's GPUs on its node, and dpar
# gives it one. --gpu-bind=none would do so too, but Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES,
# which can show the ranks other jobs' GPUs.
if [[ ${SLURM_GPU_BIND:-none} == none && ${SLURM_TRES_BIND:-per_task:} == *per_task:* ]]; then
    unset SLURM_GPU_BIND SLURM_GPUS_PER_TASK SLURM_TRES_BIND SLURM_TRES_PER_TASK
fi

# scancel and preemption send SIGTERM. Outlive it, so that the ranks have time to save.
trap 'restarts_of_srun=0' TERM

is_running() {
    [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]
}

# --kill-on-bad-exit would turn the ranks' 75 into a kill; --wait still ends those that outlive a
# dead task. Some Slurm releases do not pass --cpus-per-task on to srun.
for ((restart = 1; ; restart++)); do
    srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
        --kill-on-bad-exit=0 --wait=30 \
        "${python[@]}" -m dpar.run --max-restarts "$restarts_in_place" "${program[@]}"
    code=$?
    # 2 is bad input. 138 is the time limit's SIGUSR1, to ranks that were still starting.
    if [[ $code =~ ^(0|2|75|138)$ ]] || ((restart > restarts_of_srun)) || ! is_running; then
        break
    fi
    echo "dpar: the job failed with exit code $code." \
        "Starting it again: restart $restart of $max_restarts." >&2
done

# A cancelled job saves and exits with 75 too, and requeueing would bring it back. If the first
# start was too slow for the time limit, the next would be too.
if ((code == 75 || (code == 138 && restart > 1))) && is_running; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
