"""The garbage collection of an idle rank."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from types import SimpleNamespace

import pytest

from kubecollective_worker.rank import idle_collection

WITH_REFERENCES = b"kubecollective-references:"


def test_a_call_waits_for_a_collection_that_has_begun(monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def collect():  # As a finalizer does, this lets other threads run.
        began.set()
        may_end.wait(30)

    monkeypatch.setattr(idle_collection, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(idle_collection, "gc", SimpleNamespace(**vars(gc) | {"collect": collect}))
    collection = idle_collection.IdleCollection()
    collection.call_began(WITH_REFERENCES)
    collection.call_ended()
    assert began.wait(30)
    with ThreadPoolExecutor(1) as pool:
        next_call = pool.submit(collection.call_began, WITH_REFERENCES)
        with pytest.raises(FutureTimeout):
            next_call.result(0.1)
        began.clear()
        may_end.set()
        next_call.result(30)
    collection.call_ended()
    assert began.wait(30), "the second call's references were not collected"
