"""The monitor's thread reads the stacks of running threads, and must not harm the program by it."""

import subprocess
import sys

# A finalizer that gives up the GIL, as a tensor's does, lets the other thread run on. Here that
# thread ends, so its stack is unmapped. The collection starts at each allocation in turn.
THREAD_ENDS_IN_A_COLLECTION = """
import faulthandler, gc, sys, threading
from dpar.util import stacks
faulthandler.dump_traceback_later(30, exit=True)
gc.freeze()

def descend(depth):
    if depth:
        return descend(depth - 1)
    is_deep.set()
    may_end.wait()

def end_the_thread(phase, info):
    if threading.current_thread() is not thread:
        may_end.set()
        thread.join()

for allocations in range(1, 60):
    is_deep, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=descend, args=(30,))
    thread.start()
    is_deep.wait()
    gc.collect()
    gc.callbacks.append(end_the_thread)
    gc.set_threshold(allocations)
    stacks.look_at_threads()
    gc.collect()
    gc.callbacks.clear()
"""

DURING_A_READ = """
import gc, os, sys, threading, time
from dpar.util import stacks
gc.set_threshold(123, 4, 5)
is_reading, current_frames = threading.Event(), sys._current_frames

def slowly():
    is_reading.set()
    time.sleep(0.2)
    return current_frames()

def start_a_read():
    is_reading.clear()
    threading.Thread(target=stacks.look_at_threads).start()
    is_reading.wait()

sys._current_frames = slowly
start_a_read()
stacks.look_at_threads()
print("after two reads at once", gc.get_threshold(), flush=True)
start_a_read()
if not os.fork():
    print("in a fork", gc.get_threshold(), flush=True)
    os._exit(0)
os.wait()
start_a_read()
gc.disable()
gc.set_threshold(678)
stacks.look_at_threads()
print("changed in a read", gc.isenabled(), gc.get_threshold())
"""

AFTER_A_READ = """
import gc, threading, weakref
from dpar.util import stacks
gc.disable()

def step():
    activations = {1}
    reader = threading.Thread(target=stacks.look_at_threads, daemon=True)
    reader.start()
    reader.join()
    return weakref.ref(activations)

print(step()())
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)


def test_a_thread_may_end_while_its_stack_is_read():
    result = run(THREAD_ENDS_IN_A_COLLECTION)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_program_keeps_its_settings_of_the_garbage_collector():
    result = run(DURING_A_READ)
    assert result.stdout.splitlines() == [
        "after two reads at once (123, 4, 5)",
        "in a fork (123, 4, 5)",
        "changed in a read False (678, 4, 5)",
    ], result.stderr


def test_a_read_keeps_no_variable_alive():
    assert run(AFTER_A_READ).stdout == "None\n"
