"""Which process groups the ranks agree to connect again."""

from dataclasses import replace

import pytest

from kubecollective_worker.process_groups.kept_groups import Held, agreed_handles


def held(rank, **groups):
    members = {"world": [0, 1, 2], **groups}
    return Held(7, rank, 3, len(members), members, {name: f"{name}{rank}" for name in members})


def test_a_group_is_kept_only_if_all_its_members_hold_it():
    ranks = [held(0, pair=[2, 0], half=[0, 1]), held(1, half=[1, 2]), held(2, pair=[2, 0])]
    world = ("world", ["world0", "world1", "world2"])
    assert list(agreed_handles(ranks, 0).items()) == [("pair", ["pair2", "pair0"]), world]
    assert list(agreed_handles(ranks, 1).items()) == [world]


@pytest.mark.parametrize("change", [{"epoch": 6}, {"rank": 1}, {"world_size": 4}])
def test_nothing_is_kept_if_a_rank_had_another_place(change):
    ranks = [held(0), held(1), replace(held(2), **change)]
    assert [agreed_handles(ranks, rank) for rank in range(3)] == [{}] * 3
