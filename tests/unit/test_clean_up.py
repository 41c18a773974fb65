"""An interrupt lets a `with` block clean up, but does not wait for ever."""

import contextlib
import time

import pytest

from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank import clean_up
from kubecollective_worker.rank.interrupts import Interrupts


def test_an_interrupt_that_lands_in_an_exit_comes_after_it(monkeypatch):
    monkeypatch.setattr(clean_up, "SECONDS", 30)
    interrupts, cleaned = Interrupts(), []

    def clean():
        interrupts.end(call=1)
        cleaned.append(True)

    def work():
        with contextlib.ExitStack() as stack:
            stack.callback(clean)
        time.sleep(30)

    with pytest.raises(Interrupted):
        interrupts.run(work, epoch=1, call=1)
    assert cleaned


def test_a_handler_that_blocks_is_interrupted():
    interrupts = Interrupts()

    def work():
        try:
            raise ValueError
        except ValueError:
            interrupts.end(call=1)
            time.sleep(30)

    with pytest.raises(Interrupted):
        interrupts.run(work, epoch=1, call=1)
