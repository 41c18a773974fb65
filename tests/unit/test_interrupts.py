"""Interrupting a rank's work, on the main thread and on another."""

import ctypes
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank.interrupts import Interrupts


def end_once_begun(interrupts, **what):
    begun = threading.Event()
    threading.Thread(target=lambda: begun.wait(30) and interrupts.end(**what)).start()
    return begun


@pytest.mark.parametrize("what", [{"epoch": 3}, {"call": 7}])
@pytest.mark.parametrize("lost_signals", [0, 1])
def test_a_sleep_on_the_main_thread_ends_and_its_clean_up_is_not_interrupted_again(
    what, lost_signals, monkeypatch
):
    """A signal is as good as lost if it comes just before the sleep's system call."""
    interrupts, cleaned = Interrupts(), []
    sends = itertools.chain([lambda *_: None] * lost_signals, itertools.repeat(signal.pthread_kill))
    monkeypatch.setattr(signal, "pthread_kill", lambda *arguments: next(sends)(*arguments))
    begun = end_once_begun(interrupts, **what)

    def work():
        try:
            begun.set()
            time.sleep(30)
        finally:
            interrupts.end(**what)
            cleaned.append(ctypes.CDLL(None).usleep(300_000))  # A signal would make it return -1.

    slept_to_the_end = time.monotonic() + 30
    with pytest.raises(Interrupted):
        interrupts.run(work, epoch=3, call=7)
    assert time.monotonic() < slept_to_the_end
    assert cleaned == [0]


def test_python_code_on_another_thread_ends():
    interrupts = Interrupts()
    begun = end_once_begun(interrupts, epoch=1)

    def work():
        begun.set()
        while True:
            time.sleep(0.001)

    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(interrupts.run, work, 1).exception(30), Interrupted)


def test_work_that_was_ended_before_it_began_does_not_run():
    interrupts, ran = Interrupts(), []
    interrupts.end(call=7)
    with pytest.raises(Interrupted):
        interrupts.run(lambda: ran.append(True), epoch=1, call=7)
    assert not ran


def test_a_late_request_does_not_hit_later_work():
    interrupts = Interrupts()
    assert interrupts.run(lambda: interrupts.end(epoch=2, call=6) or "done", 3, 7) == "done"
