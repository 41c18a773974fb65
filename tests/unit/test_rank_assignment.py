import random
from itertools import groupby

import pytest

from kubecollective_operator.plan.ranks import Candidate, assign

seeds = pytest.mark.parametrize("seed", range(20))


def scattered(chance, count, prefix="pod"):
    """Pods in random zones, racks and nodes."""
    pods = []
    for index in range(count):
        zone, rack, node = (chance.randrange(3) for _ in range(3))
        pods.append(Candidate(f"{prefix}-{index}", (f"z{zone}", f"r{rack}", f"{node}{rack}{zone}")))
    return pods


@seeds
def test_places_have_no_gap_and_each_zone_rack_and_node_is_one_run(seed):
    chance = random.Random(seed)
    pods = scattered(chance, 4096 if seed == 0 else chance.randint(1, 60))
    places = assign(pods, len(pods), {})
    assert sorted(places.values()) == list(range(len(pods)))
    in_order = sorted(pods, key=lambda pod: places[pod.name])
    for depth in (1, 2, 3):
        runs = [key for key, _ in groupby(pod.location[:depth] for pod in in_order)]
        assert len(runs) == len(set(runs))
    assert assign(chance.sample(pods, len(pods)), len(pods), {}) == places


@seeds
def test_survivors_keep_their_places_through_any_losses(seed):
    chance = random.Random(seed)
    replicas = chance.randint(1, 30)
    pods = scattered(chance, replicas)
    places = assign(pods, replicas, {})
    for turn in range(10):
        pods = [pod for pod in pods if chance.random() < 0.8]
        kept = {pod.name: places[pod.name] for pod in pods if pod.name in places}
        pods += scattered(chance, chance.randint(0, replicas // 2 + 1), prefix=f"turn{turn}")
        places = assign(pods, replicas, places)
        assert kept.items() <= places.items()
        if len(pods) >= replicas:
            assert sorted(places.values()) == list(range(replicas))
        else:
            assert places == kept
        assert assign(pods, replicas, places) == places


def test_replacements_go_beside_the_pods_that_are_nearest_to_them():
    pods = [
        Candidate("old-west", ("west", "n1")),
        Candidate("old-east", ("east", "n2")),
        Candidate("new-east", ("east", "n3")),
        Candidate("new-west", ("west", "n4")),
    ]
    places = assign(pods, 4, {"old-west": 0, "old-east": 3})
    assert list(places) == ["old-west", "new-west", "new-east", "old-east"]


def test_of_too_many_pods_the_earliest_are_taken():
    pods = [Candidate(name, ("node",)) for name in "cba"]
    assert set(assign(pods, 2, {})) == {"c", "b"}
