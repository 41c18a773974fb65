"""Calls that leave something for a later call to pair with, and calls that only seem to.

Each case takes a group or a role of three ranks, on any backend. Register this module to be pickled
by value. Threads are released and awaited through events, so no case depends on timing.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import kubecollective as kc

RANKS = 3
_SECONDS = 60
_CROSSED = "different calls began have paired"


def _neighbours(ctx):
    return (ctx.rank + 1) % RANKS, (ctx.rank - 1) % RANKS


def _send(ctx, value, group=None, tag=0):
    tensor = torch.tensor([value], device=ctx.device)
    ctx.state["send"] = dist.isend(tensor, _neighbours(ctx)[0], group, tag)


def _receive(ctx, group=None, tag=0):
    tensor = torch.tensor([0], device=ctx.device)
    dist.recv(tensor, _neighbours(ctx)[1], group, tag)
    return tensor.item()


def _pass_on(ctx, value, group=None):
    """Rank 0 sends first and the others receive first, as NCCL needs."""
    tensor = torch.tensor([value], device=ctx.device)
    if ctx.rank:
        tensor.fill_(_receive(ctx, group))
    dist.send(tensor, _neighbours(ctx)[0], group)
    return tensor.item() if ctx.rank else _receive(ctx, group)


def _total(ctx, value, group=None):
    tensor = torch.tensor([value], device=ctx.device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def _leave_thread(ctx, name, work):
    """Start a thread that does its work only when a later call runs `_finish_thread`."""
    go, results = threading.Event(), []

    def run():
        go.wait()
        try:
            results.append(work())
        except RuntimeError as error:
            results.append(str(error))

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    ctx.state[name] = go, thread, results


def _finish_thread(ctx, name):
    go, thread, results = ctx.state.pop(name)
    go.set()
    thread.join()
    return results[0]


def _on_lasting_thread(work):
    """The result of work on a thread that then stays alive, as one that prefetches does."""
    result = Future()

    def run():
        result.set_result(work())
        threading.Event().wait()

    threading.Thread(target=run, daemon=True).start()
    return result.result()


def _make_subgroup(group):
    _run(group, lambda ctx: ctx.state.update(own=dist.new_group()))
    _run(group, lambda ctx: _pass_on(ctx, 0, ctx.state["own"]))


def _run(group, function, *args):
    return group.run(function, *args, timeout=_SECONDS)


def _refused(group, function, words):
    with pytest.raises(kc.RankError, match=words) as caught:
        _run(group, function)
    assert "their process groups" in caught.value.message
    return caught.value


def assert_nothing_is_left(group):
    assert [_run(group, _pass_on, value) for value in (222, 333)] == [[222] * 3, [333] * 3]
    assert _run(group, _total, 5) == [15] * 3


# Each of these must fail, and cost the epoch.


def a_send_on_every_rank(group):
    _refused(group, lambda ctx: _send(ctx, 111), "ranks 0-2 returned with a send that no rank")


def a_receive_on_one_rank(group):
    def post(ctx):
        if ctx.rank == 1:
            ctx.state["receive"] = dist.irecv(torch.tensor([0], device=ctx.device), 0)

    assert _refused(group, post, "rank 1 returned with a receive that no send").rank == 1


def a_send_in_a_call_to_one_rank(group):
    _refused(group.rank(2), lambda ctx: _send(ctx, 111), "rank 2 began a send or a receive")


def a_send_before_an_error_on_every_rank(group):
    _refused(group, lambda ctx: _send(ctx, 111) or 1 / 0, "ZeroDivisionError")


def an_old_threads_collective_that_meets_a_calls_on_a_subgroup(group):
    def cross(ctx):
        if ctx.rank == 0:
            return _finish_thread(ctx, "old"), _total(ctx, 1, ctx.state["own"])
        return _total(ctx, 1, ctx.state["own"]), _finish_thread(ctx, "old")

    _make_subgroup(group)
    _run(group, lambda ctx: _leave_thread(ctx, "old", lambda: _total(ctx, 9, ctx.state["own"])))
    _refused(group, cross, _CROSSED)


def an_old_threads_send_that_a_call_receives_on_a_subgroup(group):
    def leave(ctx):
        if ctx.rank == 0:
            _leave_thread(ctx, "old", lambda: _send(ctx, 111, ctx.state["own"]))

    def cross(ctx):
        if ctx.rank == 0:
            return _finish_thread(ctx, "old")
        return _receive(ctx, ctx.state["own"]) if ctx.rank == 1 else None

    _make_subgroup(group)
    _run(group, leave)
    _refused(group, cross, _CROSSED)


def a_send_on_a_subgroup(group):
    _make_subgroup(group)
    _refused(group, lambda ctx: _send(ctx, 111, ctx.state["own"]), "a send that no rank received")


def a_send_on_a_subgroup_from_a_pools_job(group):
    def send(ctx):
        ctx.state["pool"] = pool = ThreadPoolExecutor(1)
        pool.submit(_send, ctx, 111, ctx.state["own"]).result()

    _make_subgroup(group)
    _refused(group, send, "a send that no rank received")


def two_calls_threads_that_meet_on_a_subgroup(group):
    def leave(ctx, name, value):
        _leave_thread(ctx, name, lambda: _total(ctx, value, ctx.state["own"]))

    def cross(ctx):
        return [_finish_thread(ctx, name) for name in ("ab" if ctx.rank else "ba")]

    _make_subgroup(group)
    _run(group, leave, "a", 1)
    _run(group, leave, "b", 1000)
    _refused(group, cross, _CROSSED)


def threads_that_stay_one_message_ahead_on_a_subgroup(group):
    def send(ctx, value):
        if ctx.rank == 0:
            _on_lasting_thread(lambda: _send(ctx, value, ctx.state["own"]))

    def send_and_receive(ctx):
        ctx.state["earlier"] = ctx.state.get("send")
        send(ctx, 222)
        return ctx.rank == 1 and _on_lasting_thread(lambda: _receive(ctx, ctx.state["own"]))

    _make_subgroup(group)
    _run(group, send, 111)
    _refused(group, send_and_receive, _CROSSED)


def a_send_and_a_receive_with_different_tags(group):
    def post(ctx):
        _send(ctx, 111, tag=1)
        ctx.state["receive"] = dist.irecv(torch.tensor([0]), _neighbours(ctx)[1], tag=2)

    _refused(group, post, "a send that no rank received")


def a_receive_from_any_rank(group):
    def post(ctx):
        if ctx.rank == 1:
            ctx.state["receive"] = dist.irecv(torch.tensor([0]))

    _refused(group, post, "rank 1 returned with a receive that no send")


# Each of these must keep the epoch.


def unequal_numbers_of_messages(group):
    def fan_out(ctx):
        tensor = torch.tensor([7 * (ctx.rank == 0)], device=ctx.device)
        for peer in () if ctx.rank else (1, 2):
            dist.send(tensor, peer)
        return dist.recv(tensor, 0) or tensor.item() if ctx.rank else 7

    assert _run(group, fan_out) == [7] * 3


def a_send_that_torch_refuses(group):
    def try_first(ctx):
        if ctx.rank == 0:
            try:
                ctx.group.send([torch.ones(1, device=ctx.device)] * 2, 1, 0)
            except (RuntimeError, ValueError):
                return _pass_on(ctx, 4)
        return ctx.rank and _pass_on(ctx, 4)

    assert _run(group, try_first) == [4] * 3


def a_collective_that_a_later_call_waits_for(group):
    def begin(ctx):
        tensor = torch.tensor([2], device=ctx.device)
        ctx.state["sum"] = dist.all_reduce(tensor, async_op=True), tensor

    _run(group, begin)
    assert _run(group, _total, 1) == [3] * 3
    assert (
        _run(group, lambda ctx: ctx.state["sum"][0].wait() and int(ctx.state["sum"][1])) == [6] * 3
    )


def old_threads_that_are_kept_off_the_roles_group(group):
    """The next call is told, and never sees their data."""

    def leave(ctx):
        if ctx.rank == 1:
            _leave_thread(ctx, "sender", lambda: _send(ctx, 111))
            _leave_thread(ctx, "adder", lambda: _total(ctx, 1000))

    def meet(ctx):
        errors = [_finish_thread(ctx, name) for name in ("sender", "adder") if ctx.rank == 1]
        refused = sum("must not use this process group" in error for error in errors)
        ctx.state["seen"] = refused, _pass_on(ctx, 222), _total(ctx, 1)

    _run(group, leave)
    with pytest.raises(
        kc.RankError, match=r"rank 1 raised .*this call ran, but the thread 'adder'"
    ):
        _run(group, meet)
    assert _run(group, lambda ctx: ctx.state["seen"]) == [(0, 222, 3), (2, 222, 3), (0, 222, 3)]


def an_old_pool_on_one_rank(group):
    def add(ctx, value):
        pool = ctx.state.setdefault("pool", ThreadPoolExecutor(1))
        return _total(ctx, value) if ctx.rank else pool.submit(_total, ctx, value).result()

    assert [_run(group, add, value) for value in (1, 2)] == [[3] * 3, [6] * 3]


def callbacks_that_begin_collectives(group):
    def chain(ctx, value):
        first = dist.all_reduce(torch.tensor([0]), async_op=True)
        if ctx.rank:  # The callback then runs on this thread, and on rank 0 on the backend's.
            first.wait()
        return first.get_future().then(lambda _: _total(ctx, value)).wait()

    assert [_run(group, chain, value) for value in (1, 2, 3)] == [[3] * 3, [6] * 3, [9] * 3]


def tags_and_receives_from_any_rank(group):
    def collect(ctx):
        if ctx.rank:
            works = [dist.isend(torch.tensor([ctx.rank]), 0, tag=tag) for tag in range(50)]
            return all(work.wait() for work in works)
        tensor = torch.tensor([0])
        return sum(dist.recv(tensor, tag=tag // 2) for tag in reversed(range(100)))

    assert _run(group, collect) == [150, True, True]


def a_thread_with_its_own_group_across_calls(group):
    def begin(ctx):
        tensor = torch.tensor([2])
        work = dist.all_reduce(tensor, group=ctx.state["own"], async_op=True)
        return work, tensor

    def finish(ctx):
        work, tensor = _finish_thread(ctx, "saver") if ctx.rank else ctx.state["begun"]
        return work.wait() and tensor.item()

    def release_rank_0(ctx):
        if ctx.rank == 0:
            ctx.state["begun"] = _finish_thread(ctx, "saver")
        return _total(ctx, 1)

    _run(group, lambda ctx: ctx.state.update(own=dist.new_group(backend="gloo")))
    _run(group, lambda ctx: _leave_thread(ctx, "saver", lambda: begin(ctx)))
    assert _run(group, release_rank_0) == [3] * 3
    with pytest.raises(kc.RankError, match="ZeroDivisionError"):
        _run(group, lambda ctx: 1 / 0)
    assert _run(group, finish) == [6] * 3


def a_thread_that_ends_within_its_call_on_one_rank_only(group):
    """As with `dcp.async_save`, when one rank has more to do after it."""

    def begin(ctx):
        tensor = torch.tensor([2])
        return dist.all_reduce(tensor, group=ctx.state["own"], async_op=True), tensor

    def save(ctx):
        _leave_thread(ctx, "saver", lambda: begin(ctx))
        if ctx.rank == 0:
            ctx.state["begun"] = _finish_thread(ctx, "saver")

    def finish(ctx):
        work, tensor = _finish_thread(ctx, "saver") if ctx.rank else ctx.state["begun"]
        return work.wait() and tensor.item()

    _run(group, lambda ctx: ctx.state.update(own=dist.new_group(backend="gloo")))
    _run(group, save)
    assert _run(group, finish) == [6] * 3


UNPAIRED = [
    a_send_on_every_rank,
    a_receive_on_one_rank,
    a_send_in_a_call_to_one_rank,
    a_send_before_an_error_on_every_rank,
    an_old_threads_collective_that_meets_a_calls_on_a_subgroup,
    an_old_threads_send_that_a_call_receives_on_a_subgroup,
    a_send_on_a_subgroup,
    a_send_on_a_subgroup_from_a_pools_job,
    two_calls_threads_that_meet_on_a_subgroup,
    threads_that_stay_one_message_ahead_on_a_subgroup,
    a_send_and_a_receive_with_different_tags,
    a_receive_from_any_rank,
]
HARMLESS = [
    unequal_numbers_of_messages,
    a_send_that_torch_refuses,
    a_collective_that_a_later_call_waits_for,
    old_threads_that_are_kept_off_the_roles_group,
    an_old_pool_on_one_rank,
    callbacks_that_begin_collectives,
    tags_and_receives_from_any_rank,
    a_thread_with_its_own_group_across_calls,
    a_thread_that_ends_within_its_call_on_one_rank_only,
]
#: These need tags, receives from any rank, or what the imitation of NCCL does not check or offer.
NOT_ON_NCCL = {
    a_send_and_a_receive_with_different_tags,
    a_receive_from_any_rank,
    a_send_that_torch_refuses,
    callbacks_that_begin_collectives,
    tags_and_receives_from_any_rank,
}
WITH_SUBGROUPS = {
    an_old_threads_collective_that_meets_a_calls_on_a_subgroup,
    an_old_threads_send_that_a_call_receives_on_a_subgroup,
    a_send_on_a_subgroup,
    a_send_on_a_subgroup_from_a_pools_job,
    two_calls_threads_that_meet_on_a_subgroup,
    threads_that_stay_one_message_ahead_on_a_subgroup,
    a_thread_with_its_own_group_across_calls,
    a_thread_that_ends_within_its_call_on_one_rank_only,
}


def cases(without=()):
    """The parameters for a test that passes each to `check`."""
    return [
        pytest.param(case, id=case.__name__) for case in UNPAIRED + HARMLESS if case not in without
    ]


def check(case, group):
    # On NCCL, the first message between two ranks blocks until both are there.
    _run(group, _pass_on, 0)
    before = _run(group, lambda ctx: ctx.epoch)
    case(group)
    assert_nothing_is_left(group)
    assert (_run(group, lambda ctx: ctx.epoch) == before) is (case in HARMLESS)
