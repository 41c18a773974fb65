"""The search for a slow node, on a simulated fabric."""

import math
import random
from itertools import combinations

import pytest

from kubecollective_worker.fabric import search
from kubecollective_worker.rank.builtin_calls.fabric_check import sizes


def simulate(count, slow, seed):
    """Each trial is randomly up to 10% faster or slower, and one in fifty is five times slower."""
    rng, rounds = random.Random(seed), []

    def speed(pair):
        slowdown = 0.2 if rng.random() < 0.02 else 1
        return (0.4 if slow in pair else 1) * rng.uniform(0.9, 1.1) * slowdown

    def measure(pairs):
        rounds.append(pairs)
        return {pair: speed(pair) for pair in pairs}

    _, outlier = search.search(count, measure)
    return (outlier.index if outlier else None), len(rounds)


@pytest.mark.parametrize("count", [*range(1, 20), 511, 512])
def test_no_node_is_in_two_pairs_of_a_round_and_each_has_two_partners(count):
    rounds = search.rounds(count)
    for pairs in rounds:
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len(set(busy))
    measured = [pair for pairs in rounds for pair in pairs]
    assert all(sum(node in p for p in measured) >= min(2, count - 1) for node in range(count))
    if count <= search.ALL_PAIRS_UP_TO:
        assert sorted(measured) == list(combinations(range(count), 2))


def test_any_one_slow_node_among_512_is_found_in_fewer_than_log_n_rounds():
    for slow in range(512):
        found, rounds = simulate(512, slow, seed=slow)
        assert found == slow
        assert rounds < math.log2(512)


@pytest.mark.parametrize("count", [3, 8, 9, 512])
def test_noise_alone_flags_no_node(count):
    assert {simulate(count, None, seed)[0] for seed in range(50)} == {None}


def test_one_fast_trial_of_the_other_nodes_flags_no_node():
    assert search.slowest({(0, 1): [1, 1, 1], (0, 2): [1, 1, 1], (1, 2): [3, 1, 1]}) is None


@pytest.mark.parametrize("unlucky", range(3))
def test_one_slow_trial_of_the_other_nodes_does_not_hide_a_slow_node(unlucky):
    trials = {(0, 1): [180] * 3, (0, 2): [180] * 3, (1, 2): [1500] * 3}
    trials[1, 2][unlucky] = 194
    _, outlier = search.search(3, lambda pairs: {pair: trials[pair].pop(0) for pair in pairs})
    assert outlier == search.Outlier(0, best=180, usual=1500)


def test_neither_of_only_two_nodes_is_flagged():
    assert simulate(2, 1, seed=0)[0] is None


@pytest.mark.parametrize(
    ("largest", "expected"), [(4, [4]), (4096, [4, 8, 64, 512, 4096]), (1001, [4, 12, 124, 1000])]
)
def test_the_sweep_ends_at_the_largest_size(largest, expected):
    assert sizes(largest) == expected
