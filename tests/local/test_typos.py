"""Typos, hangs and killed ranks under models on four Gloo ranks, in two pods."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import kubecollective as kc
from kubecollective_worker.pickling import pickler
from kubecollective_worker.process_groups import verification
from tests import typo_cases
from tests.local_groups import RECOVERY, RoleUnderTest, send_signal
from tests.typo_cases import assert_typos_change_nothing, keeps_groups

pytestmark = pytest.mark.slow

ALL = (0, 1, 2, 3)


@pytest.fixture(scope="module")
def group():
    for module in (sys.modules[__name__], typo_cases):
        pickler.cloudpickle.register_pickle_by_value(module)
    spec = {
        "workers": [{"replicas": 2, "ranksPerPod": 2}],
        "recovery": RECOVERY | {"hangTimeoutSeconds": 10},
    }
    with kc.local(spec, name="typos", timeout=240, output=None) as group:
        yield group


@keeps_groups
@pytest.mark.parametrize("kind", ["hybrid", "tensor parallel", "fsdp, prefetching", "ddp, unused"])
def test_a_model_trains_on_as_if_there_had_been_no_typo(group, kind):
    typos = {
        0: ("before forward", [3]),
        1: ("in forward", [0]),
        # With tensor parallelism, ranks 0 and 2 would not wait for rank 1 alone, and would step.
        2: ("in backward", [0, 1] if kind == "tensor parallel" else [1]),
        3: ("in backward", ALL),
    }
    assert_typos_change_nothing(group, kind, typos)


@keeps_groups
@pytest.mark.parametrize("typo", [("before forward", [0]), ("in backward", ALL)])
def test_a_static_graph_survives_a_typo_in_its_first_step(group, typo):
    assert_typos_change_nothing(group, "ddp, static", {0: typo, 2: typo})


@keeps_groups
def test_ddp_survives_a_typo_that_lets_only_some_ranks_arrange_their_buckets(group):
    """That takes two broadcasts in the second step, and rank 2's do not pass through rank 3."""
    assert_typos_change_nothing(group, "ddp", {1: ("before forward", [3])})


@keeps_groups
def test_a_model_is_lost_if_half_of_its_mesh_has_stepped(group):
    group.run(typo_cases.build, "tensor parallel", timeout=120)
    with pytest.raises(kc.RankError, match="modle"):
        group.run(typo_cases.step, 0, "in backward", [1], timeout=60)
    with pytest.raises(kc.RankError, match=r"no longer exists.*weights disagree"):
        group.run(typo_cases.step, 0, timeout=60)


@keeps_groups
def test_groups_that_were_lost_stay_so_through_a_failed_formation(group):
    def lose(ctx):
        check = verification.check_values

        def check_and_fail(*args):
            verification.check_values = check
            check(*args)
            raise RuntimeError("once")

        verification.check_values = check_and_fail
        ctx.state["pid"] = os.getpid()
        dist.destroy_process_group()
        dist.barrier()

    with pytest.raises(kc.RankError, match="Default process group"):
        group.run(lose, timeout=60)
    found = group.run(lambda ctx: (ctx.state["pid"] == os.getpid(), ctx.groups_kept), timeout=120)
    assert found == [(True, False)] * 4


@keeps_groups
def test_a_hang_on_a_kept_subgroup_is_found_and_blamed(group):
    def add(ctx, skips=None, raises=None):
        if ctx.rank == raises:
            raise NameError("modle")
        if ctx.rank == skips:
            time.sleep(600)
        dist.all_reduce(total := torch.ones(1), group=ctx.state["own"])
        return total.item()

    group.run(lambda ctx: ctx.state.update(own=dist.new_group()), timeout=60)
    with pytest.raises(kc.RankError, match="modle"):
        group.run(add, raises=0, timeout=60)
    workers = RoleUnderTest(group)
    with pytest.raises(kc.RankError, match="They keep their process groups"):
        group.run(add, skips=2, timeout=60)
    workers.healed("Hang", rank=2, lost=set())
    assert group.run(add, timeout=60) == [4] * 4


def test_on_formed_rebuilds_a_model_after_a_rank_is_killed(group):
    def rebuild(ctx):
        if not ctx.groups_kept or "training" not in ctx.state:
            typo_cases.build(ctx, "tensor parallel")

    group.run(lambda ctx: ctx.state.clear(), timeout=60)
    group.on_formed(rebuild, timeout=120)
    first = [group.run(typo_cases.step, number, timeout=60) for number in range(2)]
    workers = RoleUnderTest(group)
    send_signal("KILL", group.rank(1).run(lambda ctx: os.getpid()))
    workers.healed("RankDied", rank=1, lost={1})
    assert [group.run(typo_cases.step, number, timeout=60) for number in range(2)] == first
