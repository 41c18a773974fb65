"""A typo costs one call: process groups and models are kept, and `on_formed` rebuilds the rest."""

import sys

import pytest
import torch
import torch.distributed as dist

import kubecollective as kc
from kubecollective_worker.pickling import pickler
from kubecollective_worker.process_groups.kept_groups import MAX_GROUPS
from tests import pairing_cases, typo_cases
from tests.typo_cases import assert_typos_change_nothing, keeps_groups

ALL = (0, 1, 2)


@pytest.fixture(scope="module", autouse=True)
def pickle_functions_by_value():
    for module in (sys.modules[__name__], pairing_cases, typo_cases):
        pickler.cloudpickle.register_pickle_by_value(module)
    yield
    pickler.cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def group(local_group):
    with kc.connect(output=None) as group:
        yield group
        group.on_formed(None)
        group.run(lambda ctx: ctx.state.clear(), timeout=60)


def form_again(group):
    """The quickest way: a send that nobody receives."""
    with pytest.raises(kc.RankError, match="a send") as raised:
        group.rank(0).run(pairing_cases._send, 1, timeout=60)
    return raised.value.message


def total(ctx, name):
    return pairing_cases._total(ctx, 1, ctx.state[name])


@keeps_groups
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_model_trains_on_as_if_there_had_been_no_typo(group, kind):
    typos = {
        0: ("before backward", [1]),
        1: ("before forward", [0]),
        2: ("in backward", [2]),
        3: ("in backward", ALL),
    }
    assert_typos_change_nothing(group, kind, typos)


@keeps_groups
def test_a_typo_in_one_ranks_evaluation_leaves_all_agreed_on_whether_to_broadcast_buffers(group):
    def evaluate(ctx):
        model, _, typo = ctx.state["training"]
        typo.where = "in forward" if ctx.rank == 1 else ""
        with torch.no_grad():
            model(torch.ones(typo_cases.WIDTH))

    group.run(typo_cases.build, "ddp", timeout=60)
    with pytest.raises(kc.RankError, match="modle\nIt failed inside a forward or backward pass"):
        group.run(evaluate, timeout=60)
    assert len(group.run(typo_cases.step, 0, timeout=60)) == 3


@keeps_groups
def test_a_typo_outside_a_step_on_all_ranks_leaves_the_gradients(group):
    def backward(ctx):
        ctx.state["model"] = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        ctx.state["model"](torch.ones(1)).backward()
        raise NameError("modle")

    with pytest.raises(kc.RankError) as raised:
        group.run(backward, timeout=60)
    assert "gradients" not in raised.value.message
    assert group.run(lambda ctx: ctx.state["model"].module.bias.grad.item()) == [1] * 3


@keeps_groups
def test_a_static_graph_goes_on_averaging_what_the_failed_call_had_frozen(group):
    def freeze(ctx):
        ctx.state["training"][0].module[0].requires_grad_(False)
        return 1 / ctx.rank, dist.barrier()

    def thaw(ctx):
        layer = ctx.state["training"][0].module[0]
        assert not layer.weight.requires_grad
        layer.requires_grad_()
        typo_cases.step(ctx, 0)
        return layer.weight.tolist()

    group.run(typo_cases.build, "ddp, static", timeout=60)
    with pytest.raises(kc.RankError, match="ZeroDivisionError"):
        group.run(freeze, timeout=60)
    first, *others = group.run(thaw, timeout=60)
    assert others == [first] * 2


def test_the_error_says_that_only_some_ranks_have_stepped(group):
    group.run(typo_cases.build, "ddp", timeout=60)
    with pytest.raises(kc.RankError, match=r"modle\nOnly some ranks.*weights disagree"):
        group.run(typo_cases.step, 0, "before step", [1], timeout=60)


@keeps_groups
def test_a_model_whose_ranks_have_stepped_unevenly_is_not_kept(group):
    def steps(ctx):
        return [typo_cases.step(ctx, number, "before step", [1]) for number in range(2)]

    group.run(typo_cases.build, "ddp", timeout=60)
    with pytest.raises(kc.RankError, match="modle"):
        group.run(steps, timeout=60)
    with pytest.raises(kc.RankError, match=r"no longer exists.*weights disagree"):
        group.run(typo_cases.step, 0, timeout=60)


@keeps_groups
def test_subgroups_are_kept_and_one_that_was_half_made_is_not_in_the_way(group):
    def make(ctx, typo=False):
        ctx.state["pair"] = dist.new_group([2, 0])
        if typo and ctx.rank == 1:
            raise NameError("modle")
        ctx.state["new"] = dist.new_group()

    group.run(lambda ctx: ctx.state.update(old=dist.new_group(), world=ctx.group))
    with pytest.raises(kc.RankError, match="They keep their process groups"):
        group.run(make, typo=True, timeout=60)
    assert all(group.run(lambda ctx: ctx.groups_kept and ctx.state["world"] is ctx.group))
    assert group.run(lambda ctx: ctx.rank == 1 or total(ctx, "pair"), timeout=60) == [2, True, 2]
    group.run(make, timeout=60)
    assert group.run(total, "old", timeout=60) == group.run(total, "new", timeout=60) == [3] * 3


@keeps_groups
def test_a_kept_subgroup_refuses_older_threads_and_still_finds_what_is_unpaired(group):
    def leave(ctx):
        ctx.state["own"] = dist.new_group()
        if ctx.rank == 1:
            pairing_cases._leave_thread(ctx, "old", lambda: total(ctx, "own"))

    def meet(ctx):
        refusal = pairing_cases._finish_thread(ctx, "old") if ctx.rank == 1 else ""
        return "has formed again" in refusal, total(ctx, "own")

    group.run(leave, timeout=60)
    form_again(group)
    assert group.run(meet, timeout=60) == [(False, 3), (True, 3), (False, 3)]
    with pytest.raises(kc.RankError, match="a send that no rank received"):
        group.run(lambda ctx: pairing_cases._send(ctx, 111, ctx.state["own"]), timeout=60)
    passed = group.run(lambda ctx: pairing_cases._pass_on(ctx, 222, ctx.state["own"]), timeout=60)
    assert passed == [222] * 3


@keeps_groups
def test_the_default_store_is_new_and_whole_in_each_epoch(group):
    def use(ctx):
        store = dist.distributed_c10d._get_default_store()
        store.queue_push(f"queue {ctx.rank}", "item")
        return store.queue_len(f"queue {ctx.rank}")

    assert group.run(use) == [1] * 3
    form_again(group)
    assert group.run(use) == [1] * 3


@keeps_groups
def test_too_many_groups_are_all_lost(group):
    def make(ctx):
        ctx.state["many"] = [dist.new_group([0]) for _ in range(MAX_GROUPS)]

    group.run(make, timeout=60)
    form_again(group)
    assert group.run(lambda ctx: ctx.groups_kept, timeout=60) == [False] * 3


def test_on_formed_runs_now_and_after_each_formation_until_it_is_replaced_or_removed(group):
    async def note(ctx, name):
        ctx.state.setdefault("runs", []).append((name, pairing_cases._total(ctx, 1)))
        return (each for each in "a value that cannot be pickled")

    def runs_after_a_formation():
        """Its call waits for the function, which another `on_formed` would interrupt."""
        form_again(group)
        return group.run(lambda ctx: ctx.state.pop("runs", []), timeout=60)

    group.on_formed(note, "first")
    assert runs_after_a_formation() == [[("first", 3)] * 2] * 3
    group.role("worker").on_formed(note, name="second")
    assert runs_after_a_formation() == [[("second", 3)] * 2] * 3
    group.on_formed(None)
    assert runs_after_a_formation() == [[]] * 3


def test_an_on_formed_that_raises_is_removed_and_the_next_call_is_told(group):
    def rebuild(ctx):
        ctx.state["runs"] = runs = ctx.state.get("runs", 0) + 1
        if runs > 1 and ctx.rank == 1:
            raise NameError("modle")
        dist.barrier()

    restarts = group.status().restarts
    group.on_formed(rebuild)
    form_again(group)
    with pytest.raises(kc.RankError, match=r"not run.*on_formed.*removed: rank 1 raised") as raised:
        group.run(lambda ctx: ctx.state.clear(), timeout=60)
    assert isinstance(raised.value.__cause__, NameError)
    assert group.run(lambda ctx: ctx.state["runs"], timeout=60) == [2] * 3
    assert group.status().restarts == restarts


@pytest.mark.parametrize("arguments", [("rebuild",), (None, 1)])
def test_on_formed_refuses_what_is_no_function(group, arguments):
    with pytest.raises(TypeError, match="None"):
        group.on_formed(*arguments)
