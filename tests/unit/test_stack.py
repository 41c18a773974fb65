import faulthandler
import subprocess
import sys
import sysconfig
import threading

import pytest

from kubecollective_worker.rank import stack
from kubecollective_worker.rank.stack import Frame

LIBRARIES = sysconfig.get_path("purelib")
RUNTIME = [
    Frame(f"{LIBRARIES}/ray/_private/workers/default_worker.py", 1, "<module>"),
    Frame("/kubecollective/kubecollective_worker/rank/actor.py", 2, "execute"),
]
IN_TORCH = Frame(f"{LIBRARIES}/torch/distributed/distributed_c10d.py", 3, "all_reduce")


@pytest.mark.parametrize(
    "file",
    ["/app/train.py", "/home/ray/train.py", "/tmp/ray/kubecollective/folders/1a/train.py"],
)
@pytest.mark.parametrize("outer", [RUNTIME, []], ids=["in a call", "in a job"])
def test_a_stack_begins_at_the_users_code_and_its_line_is_the_users_last(file, outer):
    frames = [*outer, Frame(file, 9, "main", "step()"), Frame(file, 4, "step"), IN_TORCH]
    assert stack.own_line(frames) == f"{file}:4 in step"
    assert stack.render(frames) == f"{file}:9 in main\n    step()\n{file}:4 in step\n{IN_TORCH}"


def test_a_call_straight_into_a_library_is_shown_there():
    assert stack.own_line([*RUNTIME, IN_TORCH]) == str(IN_TORCH)


def test_a_rank_with_no_call_is_idle_and_one_with_no_frames_is_unknown():
    assert "idle" in stack.render(RUNTIME)
    assert "idle" in stack.own_line(RUNTIME)
    assert stack.render([]) == stack.own_line([]) == ""


def test_the_main_thread_is_found_in_a_dump_that_another_thread_wrote(tmp_path):
    waiting, done, live = threading.Lock(), threading.Lock(), []
    waiting.acquire()
    done.acquire()

    def dump():
        with waiting, (tmp_path / "dump").open("w") as file:
            faulthandler.dump_traceback(file, all_threads=True)
            live.extend(stack.main_thread_frames())
        done.release()

    threading.Thread(target=dump).start()
    waiting.release(), done.acquire()  # One line, so that both looks find the thread on it.
    innermost = stack.parse_dump((tmp_path / "dump").read_text())[-1]
    assert innermost == live[-1]
    assert innermost.source.startswith("waiting.release()")


#: Each look is from a new thread, as the probe's are, so that it has frames to allocate.
LOOKS_AMID_GARBAGE = """
import gc, threading, time
from kubecollective_worker.host import threads

def look():
    while True:
        (thread := threading.Thread(target=threads.top_frames)).start()
        thread.join()

def leave_garbage():
    cycle = [threading.local()]
    cycle.append(cycle)
    time.sleep(0)

gc.set_threshold(20)
threading.Thread(target=look, daemon=True).start()
for _ in range(20_000):
    leave_garbage()
assert gc.isenabled()
"""


#: Each collection lets the other thread leave the frames that are being walked.
WALKS_AMID_GARBAGE = """
import gc, threading, time
from kubecollective_worker.host import threads

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(1e-5)

def work():
    while True:
        descend(400)
        time.sleep(1e-5)

threading.Thread(target=work, daemon=True).start()
gc.callbacks.append(lambda *_: time.sleep(1e-4))
gc.set_threshold(20)
for _ in range(100):
    time.sleep(1e-5)
    [frame.f_lineno for frame in threads.all_frames()]
assert gc.isenabled()
"""


@pytest.mark.parametrize("program", [LOOKS_AMID_GARBAGE, WALKS_AMID_GARBAGE], ids=["look", "walk"])
def test_a_garbage_collection_during_a_look_at_the_threads_does_no_harm(program):
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
