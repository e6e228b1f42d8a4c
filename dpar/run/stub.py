"""What mpiexec or srun starts in place of a rank. It has a fork server start the real one.

Its arguments are the server's name and place. Where the place is "remote", the first stub has to
start the server, and dpar.run's own arguments follow.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from urllib.parse import unquote_to_bytes

from dpar.monitor.channel import Invitation, connect_on_this_host
from dpar.util.text import say

VARIABLE = "DPAR_RUN_CONTROL"  # Holds the launcher's invitation.
PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    """Send the server what a rank would have inherited, and wait for the job's end."""
    name, place, *words = (os.fsdecode(unquote_to_bytes(word[1:])) for word in sys.argv[1:])
    invitation = Invitation(*json.loads(os.environ.pop(VARIABLE)))
    variables, start = dict(os.environ), None
    listed = map(int, os.listdir("/proc/self/fd"))
    files = [n for n in listed if os.path.lexists(f"/proc/self/fd/{n}") and os.get_inheritable(n)]
    if place == "remote":
        _run_unless_in_reach(invitation, words)
        start = partial(_start_server, words)
    else:  # The server has the job's own output.
        files = [each for each in files if each > 2]
    if place == "slurm":  # And the task's own variables, such as CUDA_VISIBLE_DEVICES.
        name += f"-{os.environ['SLURM_LOCALID']}"
        own = ("PMI", "SLURM_PMI", "SLURM_PROCID")
        variables = {key: value for key, value in variables.items() if key.startswith(own)}
    for _ in range(10):  # It may have reached a server that is just ending.
        server = connect_on_this_host(name, start)
        server.send(invitation, variables, files, place != "slurm", descriptors=files)
        if server.next() == ["started"]:
            break
    else:
        sys.exit(f"dpar: no rank could be started on {socket.gethostname()}.")
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send("signal", number))
    server.next()
    os._exit(0)  # The launcher has the ranks' codes from their monitors.


def _run_unless_in_reach(invitation: Invitation, words: list[str]) -> None:
    try:
        invitation.connect("probe").socket.close()
        return
    except OSError as error:
        say(invitation.failure(error, "Its ranks will get no signals, and no time to save."))
    from dpar.run.arguments import parse
    from dpar.run.rank import run_script

    run_script(parse(words))


def _start_server(words: list[str], listener: socket.socket) -> None:
    command = [sys.executable, "-m", "dpar.run.fork_server", str(listener.fileno()), *words]
    if code := subprocess.call(command, pass_fds=[listener.fileno()], start_new_session=True):
        sys.exit(code)


if __name__ == "__main__":
    main()
