"""A link that ends while it forms must be off the GPU before anything else gets it."""

import dataclasses
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import WRONG_VALUES
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.rank import links, reservation

INFO = RankInfo("weights", "nccl", 1, 0, 2, 0, 1, 0, 1, "127.0.0.1")


class Scripted:
    """A communicator that stops in one of its methods until the test lets it go on."""

    backend = types.SimpleNamespace(returns_early=True)
    info, group = INFO, None
    error_to_raise = None

    def __init__(self, stops_in):
        self.calls, self.stops_in = [], stops_in
        self.stopped, self.go_on = threading.Event(), threading.Event()

    def __getattr__(self, name):
        def method(*args, **kwargs):
            self.calls.append(name)
            if name == self.stops_in:
                self.stopped.set()
                assert self.go_on.wait(30)
                if self.error_to_raise:
                    raise self.error_to_raise

        return method


@pytest.fixture
def forming(monkeypatch):
    with ThreadPoolExecutor() as pool:

        def start(stops_in):
            communicator = Scripted(stops_in)
            monkeypatch.setattr(links, "Communicator", lambda *args, **kwargs: communicator)
            gpu = reservation.Reservation(lambda: None)
            steps = links.RankLinks(gpu).handlers()
            assert steps["reserve_gpu"]("weights", 1) == {"result": True}
            fields = dataclasses.asdict(INFO)
            return types.SimpleNamespace(
                communicator=communicator,
                join=pool.submit(steps["join_link"], fields, ["127.0.0.1", 1, 2], 0, 5),
                end=lambda: pool.submit(steps["end_link"], "weights", 1),
                call=lambda: pool.submit(gpu.begin_work),
            )

        yield start


def test_a_link_that_ends_while_it_connects_runs_no_collective(forming):
    link = forming(stops_in="join")
    assert link.communicator.stopped.wait(30)
    link.end().result(30)
    link.call().result(30)
    link.communicator.go_on.set()
    assert link.join.result(30) == {"error": "RuntimeError: epoch 1 is over"}
    assert "verify" not in link.communicator.calls
    assert link.communicator.calls[-2:] == ["abort", "leave"]


@pytest.mark.parametrize("ends", [1, 2])
def test_a_link_that_ends_while_it_verifies_keeps_the_gpu_until_it_has_stopped(forming, ends):
    link = forming(stops_in="verify")
    assert link.communicator.stopped.wait(30)
    waiting = [*(link.end() for _ in range(ends)), link.call()]
    early = wait(waiting, timeout=0.2).done
    link.communicator.go_on.set()
    assert not early
    assert not wait(waiting, timeout=30).not_done


@pytest.mark.parametrize("aborted", [False, True])
def test_values_are_wrong_only_if_our_own_abort_did_not_cut_them_short(forming, aborted):
    link = forming(stops_in="verify")
    link.communicator.error_to_raise = FormationError(WRONG_VALUES, "the all-reduce gave 1")
    assert link.communicator.stopped.wait(30)
    if aborted:
        ending = link.end()
        while "abort" not in link.communicator.calls:
            assert not wait([ending], timeout=0.01).done
    link.communicator.go_on.set()
    assert (link.join.result(30).get("reason") == WRONG_VALUES) is not aborted
