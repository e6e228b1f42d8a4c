"""Jobs that pause in harmless ways, and then stand still. Only `data` loads torch.

Opening a FIFO that nobody writes to stands in for a dead file server.
"""

import code
import ctypes
import os
import pdb
import subprocess
import sys
import threading
import time

import dpar

LIMIT_S = 2
PAUSE_S = 3.5  # Enough to end a job that takes it for a standstill.


def mark(text):
    os.write(2, f"<{text}>\n".encode())


def block(name="stuck_on_the_server"):
    """Blocks in a function whose source file would block as well."""
    names = {}
    exec(compile(f"def {name}():\n    open('fifo')", os.path.abspath("fifo"), "exec"), names)
    names[name]()


def compute(seconds):
    """Uses little CPU, as reading many small files does."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.02)


def connect(**options):
    return dpar.create_communicator(device="cpu", **options)


def blocks_after_pauses():
    connect()  # It stays idle.
    comm = connect(progress_timeout=LIMIT_S)
    connect()  # It gives no limit, so it changes none.
    for step in range(1, 7):  # Steps count, even without a collective.
        comm.set_step(step)
        time.sleep(0.4)
    if comm.rank == comm.size // 2:  # One rank at work is enough.
        compute(PAUSE_S)
    else:
        time.sleep(PAUSE_S)
    comm.set_step(7)
    comm.barrier()
    mark("blocking")
    if comm.rank == 1:
        threading.Thread(target=block, args=["writes"], name="writer").start()
    block()


def is_quiet_once_closed():
    connect(progress_timeout=LIMIT_S).close()
    time.sleep(PAUSE_S)


def is_suspended():
    with connect(progress_timeout=LIMIT_S):
        compute(1)  # Until the watch has seen the last collective.
        woke_at = time.monotonic()
        mark(f"pid {os.getpid()}")
        while time.monotonic() - woke_at < 5:
            woke_at = time.monotonic()
            compute(0.1)
        compute(1.5)


def waits_for_a_child():
    with connect(progress_timeout=LIMIT_S):
        busy = f"import time\nend = time.time() + {PAUSE_S}\nwhile time.time() < end: pass"
        subprocess.run([sys.executable, "-c", busy], check=True)


def waits_for_a_download():
    with connect(progress_timeout=LIMIT_S):
        slow = f"for i in $(seq {round(10 * PAUSE_S)}); do head -c 200k /dev/zero; sleep 0.1; done"
        subprocess.run(slow, shell=True, stdout=subprocess.DEVNULL, check=True)


def blocks_beside_a_monitor():
    with connect(progress_timeout=LIMIT_S):
        threading.Thread(target=compute, args=[600]).start()
        block()


def idles_at_prompts():
    class SlowTypist:
        def readline(self):
            time.sleep(PAUSE_S)
            return "continue\n"

    def read(prompt):
        time.sleep(PAUSE_S)
        raise EOFError

    with connect(progress_timeout=LIMIT_S):
        debugger = pdb.Pdb(stdin=SlowTypist(), stdout=sys.stdout, nosigint=True, readrc=False)
        debugger.set_trace()
        code.interact("", read, exitmsg="")


def holds_the_gil():
    with connect(progress_timeout=LIMIT_S) as comm:
        comm.barrier()
        ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)


def cannot_print():
    with connect(progress_timeout=LIMIT_S):
        _, full = os.pipe()
        os.dup2(full, 2)
        sys.stderr.write("x" * (1 << 20))


def data():
    """For the train command. Reading it is slow, and then it blocks in the first epoch."""
    import torch

    class Samples:
        reads = 0

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            self.reads += 1
            if self.reads > 300:
                block()
            return torch.ones(2), index % 2

    compute(PAUSE_S)
    return Samples(), None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
