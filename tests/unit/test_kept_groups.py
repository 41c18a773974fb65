"""Which process groups the ranks agree to connect again, and what the caller is told."""

from dataclasses import replace

import pytest

from kubecollective_worker.contracts.calls import Keeping, OptimizerSteps, stepped_unevenly
from kubecollective_worker.process_groups import kept_groups
from kubecollective_worker.process_groups.kept_groups import Held, agreed_handles
from kubecollective_worker.sequencing.interface import EpochEnd
from kubecollective_worker.sequencing.sequencer import Sequencer
from tests.unit.test_sequencer import SHORT_TIMEOUTS, FakeRole, in_event_loop, raised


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


@pytest.mark.parametrize(
    ("ranks", "uneven"),
    [
        ([("call", 3, 3), ("call", 3, 3)], False),
        ([("call", 3, 3), ("call", 2, 2)], True),
        ([("call", 3, 2), ("call", 3, 2)], True),
        ([("call", 0, 0), ("earlier call", 1, 1)], False),
    ],
)
def test_steps_are_uneven_if_they_differ_or_are_cut_short_within_one_call(ranks, uneven):
    assert stepped_unevenly([OptimizerSteps(*each) for each in ranks]) is uneven


@pytest.mark.parametrize(
    ("keeping", "said"),
    [
        (Keeping(True, kept=True), "keep their process groups and their models, but"),
        (Keeping(True), "have lost their process groups"),
        (Keeping(True, uneven_steps=True), "their weights disagree"),
        (None, "keep their process groups and their models if they can"),
    ],
)
@in_event_loop
async def test_the_error_says_what_the_next_formation_has_kept(keeping, said):
    def abandon(epoch, cause):
        role.epoch_ends[epoch].set_result(EpochEnd(None, False, cause, may_keep_groups=True))
        if keeping:
            role.formation = replace(role.formation, epoch=epoch + 1, keeping=keeping)
        else:
            role.ready.clear()

    role = FakeRole()
    role.abandon = abandon
    role.sequencer = Sequencer(role, replace(SHORT_TIMEOUTS, formation=5 if keeping else 0.01))
    future = role.submit()
    await role.finish(None, raised())
    assert said in (await future).message


@pytest.mark.parametrize(("value", "lazy"), [("0", False), ("1", True), ("True", True)])
def test_groups_that_connect_lazily_are_not_kept(monkeypatch, value, lazy):
    monkeypatch.setattr(kept_groups, "SUPPORTED", True)
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", value)
    assert kept_groups.is_possible() is not lazy
