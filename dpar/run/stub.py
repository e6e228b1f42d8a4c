"""What mpiexec or srun starts in place of a rank. It has a fork server start the real one.

Its arguments are the Slurm step whose tasks are those servers, if any, and dpar.run's own.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import unquote_to_bytes

from dpar.monitor.channel import Invitation, connect_on_this_host
from dpar.util.text import say

VARIABLE = "DPAR_RUN_CONTROL"  # Holds the launcher's invitation.
PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    """Send the server what a rank would have inherited, and wait for the job's end."""
    step, *words = (os.fsdecode(unquote_to_bytes(word[1:])) for word in sys.argv[1:])
    invitation = Invitation(*json.loads(os.environ.pop(VARIABLE)))
    try:
        invitation.connect("probe").socket.close()
    except OSError as error:
        from dpar.run.arguments import parse
        from dpar.run.rank import run_script

        say(invitation.failure(error, "Its ranks will get no signals, and no time to save."))
        run_script(parse(words))

    def start_server(listener: socket.socket) -> None:
        command = [sys.executable, "-m", "dpar.run.fork_server", str(listener.fileno()), *words]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.run(command, **quiet, pass_fds=[listener.fileno()], start_new_session=True)  # type: ignore[call-overload]

    variables = dict(os.environ)
    listed = map(int, os.listdir("/proc/self/fd"))
    files = [n for n in listed if os.path.lexists(f"/proc/self/fd/{n}") and os.get_inheritable(n)]
    if step:  # All the rest is the task's own.
        server = connect_on_this_host(f"{step}-{os.environ['SLURM_LOCALID']}", None)
        own = ("PMI", "SLURM_PMI", "SLURM_PROCID")
        variables = {name: value for name, value in variables.items() if name.startswith(own)}
        files = [each for each in files if str(each) == variables.get("PMI_FD")]
    else:
        server = connect_on_this_host(invitation.run, start_server)
    server.send(invitation, variables, files, not step, descriptors=files)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send("signal", number))
    server.next()
    os._exit(0)  # The launcher has the ranks' codes from their monitors.


if __name__ == "__main__":
    main()
