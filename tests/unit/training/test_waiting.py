"""From the backends' records of collectives to the straggler and its line."""

import pickle
import random
import threading
import time

import pytest
import torch

from kubecollective_worker.backends.recorder import FlightRecorder, Timings
from kubecollective_worker.contracts.progress import CollectiveSeconds, SampledLine
from kubecollective_worker.coordinator import stragglers
from kubecollective_worker.rank.training import sampler
from kubecollective_worker.rank.training.collective_time import CollectiveTime


def recorded(monkeypatch, entries, first=0):
    """Each entry has when it began and ended, and its milliseconds on a GPU."""
    records = [
        {"record_id": number, "time_created_ns": began * 10**9}
        | {"time_discovered_completed_ns": ended * 10**9}
        | ({"duration_ms": gpu} if gpu else {})
        for number, (began, ended, gpu) in enumerate(entries, first)
    ]
    text = pickle.dumps({"entries": records})
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace", lambda *_: text)
    return FlightRecorder("gloo")


def test_collectives_that_overlap_on_the_cpu_are_counted_once(monkeypatch):
    recorder = recorded(monkeypatch, [(1, 2, None), (10, 15, None), (11, 17, None), (20, 0, None)])
    assert recorder.timings(5, on_gpu=False) == Timings([(10, 5), (11, 2), (20, None)], 0)


def test_on_a_gpu_only_its_own_clock_counts(monkeypatch):
    recorder = recorded(monkeypatch, [(10, 15, 250), (11, 17, None)], first=7)
    assert recorder.timings(0, on_gpu=True) == Timings([(10, 0.25), (11, None)], 10)


def test_a_step_that_sends_or_receives_is_not_measured(monkeypatch):
    entries = [
        {"record_id": n, "time_created_ns": (n + 1) * 10**9, "is_p2p": True} for n in range(9)
    ]
    text = pickle.dumps({"entries": entries})
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace", lambda *_: text)
    times = CollectiveTime()
    for start in range(1, 10):
        times.add_step(start, start + 1)
    assert times.measure([FlightRecorder("gloo").timings(0, on_gpu=False)]) is None
    assert times.since == float("inf"), "those steps are not kept for later"


def measured(waits, step=1.0):
    """What a rank measures if its steps have one collective each, of these lengths."""
    times = CollectiveTime()
    for index in range(len(waits)):
        times.add_step(index * step, (index + 1) * step)
    return times.measure([Timings([(index * step, wait) for index, wait in enumerate(waits)])])


def test_a_few_steps_say_nothing():
    assert measured([0.1] * 7) is None
    assert measured([0.1] * 8) == pytest.approx((0.1, 0.1, 0.1, 1, 8))


def test_a_step_that_the_gpu_has_not_finished_is_measured_later():
    times = CollectiveTime()
    for index in range(8):
        times.add_step(index, index + 1)
    assert times.measure([Timings([(n, 0.1) for n in range(7)] + [(7, None)])]) is None
    assert times.since == 7
    assert times.measure([Timings([(7, 0.1)])]).median == 0.1


def test_a_step_with_more_collectives_than_the_records_hold_is_judged_by_its_end():
    times, found = CollectiveTime(), None
    for start in range(0, 80, 10):
        times.add_step(start, start + 10)
        found = times.measure([Timings([(start + 8, 0.2), (start + 9, None)], start + 8)])
    assert found.median == pytest.approx(2)


def role(rng, size, steps, late):
    """Each step takes 1 s with 5% of noise, and `late(rank, step)` seconds more."""
    ready = [[rng.gauss(1, 0.05) + late(rank, n) for rank in range(size)] for n in range(steps)]
    step = sorted(map(max, ready))[steps // 2] + 0.1
    return {r: measured([max(each) - each[r] + 0.1 for each in ready], step) for r in range(size)}


@pytest.mark.parametrize("size", [2, 4, 512])
def test_a_rank_that_is_a_fifth_slower_is_found_with_its_slowdown(size):
    rng = random.Random(size)
    found = stragglers.suspect(role(rng, size, 40, lambda rank, _: 0.25 * (rank == 1)))
    assert (found.rank, found.begins) == (1, True)
    assert found.slowdown == pytest.approx(0.22, abs=0.04)


def test_a_whole_slow_node_is_found_even_if_it_is_half_of_the_role():
    found = stragglers.suspect(role(random.Random(0), 16, 40, lambda rank, _: 0.3 * (rank >= 8)))
    assert found.rank >= 8 and found.begins


@pytest.mark.parametrize("size", [2, 4, 512])
@pytest.mark.parametrize("every", [3, 10, 1000])
def test_a_rank_that_logs_or_saves_now_and_then_is_no_straggler(size, every):
    def saves(rank, step):
        return 5 * (rank == 0 and step % every == 1)

    for seed in range(5):
        assert not stragglers.suspect(role(random.Random(seed), size, 8, saves)).begins


def test_the_slowest_rank_waits_for_nobody():
    ranks = {n: CollectiveSeconds(*[seconds] * 3, 1, 0) for n, seconds in enumerate([0.5, 0.25])}
    assert stragglers.waiting_seconds(ranks) == {0: 0.25, 1: 0}
    assert stragglers.suspect({0: ranks[0]}) is None


def lines(*shares):
    places = ["/code/train.py:9", "/lib/trainer.py:70", "/code/data.py:88", "/lib/decode.py:5"]
    found = enumerate(zip(places, shares, strict=True))
    return [SampledLine(place, share, n, "/code" in place) for n, (place, share) in found if share]


@pytest.mark.parametrize(
    ("own", "line"),
    [
        (lines(1, 0.25, 0.24, 0.2), "data.py:88"),
        (lines(1, 0.25, 0, 0.2), "decode.py:5"),
        (lines(1, 0.25, 0.05, 0.02), "trainer.py:70"),
        (lines(1, 0.07, 0.05, 0), ""),
        ([], ""),
    ],
)
def test_the_slow_line_is_the_innermost_with_the_extra_time_and_the_users_own_if_possible(
    own, line
):
    assert stragglers.slow_line(own, lines(1, 0.05, 0.04, 0.01), slowdown=0.25) == line


@pytest.mark.parametrize("work", [lambda: time.sleep(0.01), lambda: sum(range(10**6))])
def test_the_sampler_finds_the_main_thread_asleep_or_holding_the_gil(work):
    found = []
    thread = threading.Thread(target=lambda: found.extend(sampler.sample(0.3)))
    thread.start()
    while thread.is_alive():
        work()
    innermost = max(found, key=lambda line: (line.share > 0.5, line.depth))
    assert innermost.place == f"{__file__}:{work.__code__.co_firstlineno}"
    assert innermost.is_users


def test_a_delay_that_each_of_ddps_buckets_waits_for_counts_once():
    def ranks(wait, step):
        return {n: CollectiveSeconds(*[0.1 + wait * (n != 1)] * 3, step, 0) for n in range(3)}

    def slowdown(wait, step):
        known = stragglers.healthy_step(ranks(wait, step), healthy)
        return stragglers.suspect(ranks(wait, step), healthy_step=known).slowdown

    healthy = stragglers.healthy_step(ranks(0, 1.0), 0.0)
    assert slowdown(wait=3 * 0.2, step=1.2) == pytest.approx(0.2)
    assert slowdown(wait=10 * 0.03, step=1.03) == pytest.approx(0.03)
    early = ranks(0, 1.0) | {1: CollectiveSeconds(0.09, 0.09, 0.09, 1.2, 4)}
    assert stragglers.healthy_step(early, healthy) == healthy
    # The work has become less, so the earlier steps say nothing.
    assert slowdown(wait=0.1, step=0.6) == pytest.approx(0.2)
