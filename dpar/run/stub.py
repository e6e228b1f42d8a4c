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
from typing import NoReturn
from urllib.parse import unquote_to_bytes

from dpar.monitor.channel import Channel, Invitation, connect_on_this_host
from dpar.util.launch_detection import JOB_SIGNALS
from dpar.util.text import say

VARIABLE = "DPAR_RUN_CONTROL"  # Holds the launcher's invitation.
_OTHER_TASKS_START_S = 200


def main() -> None:
    """Send the server what a rank would have inherited, and wait for the job's end."""
    name, place, *words = (os.fsdecode(unquote_to_bytes(word[1:])) for word in sys.argv[1:])
    invitation = Invitation(*json.loads(os.environ.pop(VARIABLE)))
    variables, host = dict(os.environ), socket.gethostname()
    files = [int(variables["PMI_FD"])] if "PMI_FD" in variables else []
    try:
        invitation.connect("probe").socket.close()
    except OSError as error:
        if place != "remote":
            sys.exit(f"dpar: {invitation.failure(error, 'No rank can start there.')}")
        say(f"warning: {invitation.failure(error, 'Its ranks will get no signals or input.')}")
        place = "out of reach"
    connect = partial(connect_on_this_host, name, None, 0.1)
    if place == "remote":
        files = [0, 1, 2, *files]
        connect = partial(connect_on_this_host, name, partial(_start_server, words))
    elif place == "slurm":  # The task has its own output, and variables such as CUDA's.
        name += f"-{variables['SLURM_LOCALID']}"
        connect = partial(connect_on_this_host, name, None, _OTHER_TASKS_START_S)
        own = ("PMI", "SLURM_PMI", "SLURM_PROCID")
        variables = {key: value for key, value in variables.items() if key.startswith(own)}
    elif place == "out of reach":
        from dpar.run.arguments import parse
        from dpar.run.rank import run_script

        run_script(parse(words))
    for _ in range(3):  # It may have reached a server that is just ending.
        if server := connect():
            server.send(invitation, variables, place != "slurm", descriptors=files)
            if server.next() == ["started"]:
                _stand_in(server)
    sys.exit(f"dpar: no rank can start on {host}, since dpar's fork server there has ended.")


def _stand_in(wrapper: Channel) -> NoReturn:
    for number in JOB_SIGNALS:
        signal.signal(number, lambda number, _: wrapper.send("signal", number))
    wrapper.next()
    os._exit(0)  # The launcher has the ranks' codes from their monitors.


def _start_server(words: list[str], listener: socket.socket) -> None:
    command = [sys.executable, "-m", "dpar.run.fork_server", str(listener.fileno()), *words]
    if code := subprocess.call(command, pass_fds=[listener.fileno()], start_new_session=True):
        sys.exit(code)


if __name__ == "__main__":
    main()
