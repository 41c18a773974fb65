"""`kc.aggregate` on two Ray nodes. Each function here runs in the driver's process."""

import collections
import itertools
import math
import operator
import os
import signal

import numpy as np
import pytest
import ray

import kubecollective as kc
from kubecollective_worker import aggregate

LARGE = 20_000  # elements, which is too large for Ray to send to the driver


def one_hots(count, length=LARGE):
    """Input i is 1 at place i, so the sum shows how often each was counted."""

    @ray.remote(num_cpus=0)
    def one_hot(index):
        return np.eye(1, length, index)[0]

    # Each takes a node's whole resource, so that a node needs only one worker for them.
    producers = [one_hot.options(resources={node: 100}) for node in "ab"]
    return (producers[index % 2].remote(index) for index in range(count))


def test_small_large_and_repeated_inputs_count_once_each_over_many_rounds(driver):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(aggregate, "_ROUND_INPUTS", 40)
            twice, small = ray.put(np.ones(LARGE)), ray.remote(num_cpus=0)(lambda: 10.0).remote()
            refs = itertools.chain([twice, small, twice], one_hots(150))
            return kc.aggregate(refs, operator.iadd, initial=100.0, max_pending=32)

    assert driver.call(run).tolist() == [113] * 150 + [112] * (LARGE - 150)


def lookup_without_nodes(times):
    """Ray's lookup of locations, which omits each result's node the first few times."""
    real, seen = aggregate.get_local_object_locations, collections.Counter()

    def lookup(refs):
        seen.update(set(refs))
        return {
            ref: location | {"node_ids": []} if seen[ref] <= times else location
            for ref, location in real(refs).items()
        }

    return lookup


def test_large_inputs_are_folded_on_their_own_node_even_if_ray_reports_it_late(driver):
    def run():
        def node():
            return ray.get_runtime_context().get_node_id()

        @ray.remote(num_cpus=0)
        def make():
            return {"home": node(), "padding": np.zeros(LARGE), "moves": 0, "count": 1}

        def combine(a, b):
            moves = sum(each["moves"] + (each["home"] != node()) for each in (a, b))
            return {**a, "home": node(), "moves": moves, "count": a["count"] + b["count"]}

        refs = (make.options(resources={"ab"[i % 2]: 100}).remote() for i in range(100))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(aggregate, "get_local_object_locations", lookup_without_nodes(times=2))
            return kc.aggregate(refs, combine)

    result = driver.call(run)
    assert result["count"] == 100
    assert result["moves"] <= 2  # one partial result from each node


def test_large_inputs_whose_node_is_never_reported_are_folded_in_the_driver(driver):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                aggregate, "get_local_object_locations", lookup_without_nodes(times=math.inf)
            )
            return kc.aggregate(one_hots(40), operator.add)

    assert driver.call(run).tolist() == [1] * 40 + [0] * (LARGE - 40)


def test_a_worker_that_dies_in_the_middle_of_a_fold_changes_nothing(driver, tmp_path):
    def run():
        driver_pid = os.getpid()

        def combine(a, b):
            a += b
            if os.getpid() != driver_pid and a.sum() >= 5 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return a

        return kc.aggregate(one_hots(60), combine)

    assert driver.call(run).tolist() == [1] * 60 + [0] * (LARGE - 60)
    assert (tmp_path / "died").exists()


def test_the_iterable_is_consumed_lazily_and_the_driver_keeps_no_refs(driver):
    def run():
        seen = collections.Counter()
        one = ray.remote(num_cpus=0, resources={"a": 100})(lambda: 1)

        def references():
            return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

        def inputs():
            before = references()
            for taken in range(600):
                seen["ahead"] = max(seen["ahead"], taken - seen["folded"])
                seen["references"] = max(seen["references"], references() - before)
                yield one.remote()

        def combine(a, b):
            seen["folded"] += 1
            return a + b

        return kc.aggregate(inputs(), combine, initial=0, max_pending=20), seen

    total, seen = driver.call(run)
    assert total == 600
    assert seen["ahead"] < 20
    assert seen["references"] <= 60


def test_errors_reach_the_caller(driver):
    def run():
        with pytest.raises(ZeroDivisionError):
            kc.aggregate([ray.put(1), ray.remote(num_cpus=0)(lambda: 1 / 0).remote()], max)
        with pytest.raises(KeyError):
            kc.aggregate(one_hots(4), lambda a, b: {}["missing"])
        with pytest.raises(TypeError, match="takes ObjectRefs, and got int"):
            kc.aggregate([1, 2], max)
        with pytest.raises(ValueError, match="nothing to aggregate"):
            kc.aggregate([], max)
        return kc.aggregate([], max, initial=7)

    assert driver.call(run) == 7
