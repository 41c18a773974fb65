"""Rank assignment: each pod's index in its role."""

import random
from itertools import groupby

import pytest

from kubecollective_worker.contracts.placement import Candidate, assign

seeds = pytest.mark.parametrize("seed", range(20))


def scattered(rng, count, prefix="pod"):
    """Pods in random zones, racks and nodes."""
    pods = []
    for index in range(count):
        zone, rack, node = (rng.randrange(3) for _ in range(3))
        pods.append(Candidate(f"{prefix}-{index}", (f"z{zone}", f"r{rack}", f"{node}{rack}{zone}")))
    return pods


@seeds
def test_indexes_have_no_gap_and_each_zone_rack_and_node_is_contiguous(seed):
    rng = random.Random(seed)
    pods = scattered(rng, 4096 if seed == 0 else rng.randint(1, 60))
    indexes = assign(pods, len(pods), {})
    assert sorted(indexes.values()) == list(range(len(pods)))
    in_order = sorted(pods, key=lambda pod: indexes[pod.name])
    for depth in (1, 2, 3):
        runs = [key for key, _ in groupby(pod.location[:depth] for pod in in_order)]
        assert len(runs) == len(set(runs))
    assert assign(rng.sample(pods, len(pods)), len(pods), {}) == indexes


@seeds
def test_surviving_pods_keep_their_indexes_through_any_losses(seed):
    rng = random.Random(seed)
    replicas = rng.randint(1, 30)
    pods = scattered(rng, replicas)
    indexes = assign(pods, replicas, {})
    for round_ in range(10):
        pods = [pod for pod in pods if rng.random() < 0.8]
        kept = {pod.name: indexes[pod.name] for pod in pods if pod.name in indexes}
        pods += scattered(rng, rng.randint(0, replicas // 2 + 1), prefix=f"round{round_}")
        indexes = assign(pods, replicas, indexes)
        assert kept.items() <= indexes.items()
        if len(pods) >= replicas:
            assert sorted(indexes.values()) == list(range(replicas))
        else:
            assert indexes == kept
        assert assign(pods, replicas, indexes) == indexes


def test_replacements_go_beside_the_pods_that_are_nearest_to_them():
    pods = [
        Candidate("old-west", ("west", "n1")),
        Candidate("old-east", ("east", "n2")),
        Candidate("new-east", ("east", "n3")),
        Candidate("new-west", ("west", "n4")),
    ]
    indexes = assign(pods, 4, {"old-west": 0, "old-east": 3})
    assert list(indexes) == ["old-west", "new-west", "new-east", "old-east"]


def test_of_too_many_pods_the_earliest_are_taken():
    pods = [Candidate(name, ("node",)) for name in "cba"]
    assert set(assign(pods, 2, {})) == {"c", "b"}
