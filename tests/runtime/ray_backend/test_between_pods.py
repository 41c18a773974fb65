"""What Gloo alone does not give between pods: blame, abort, and nothing left behind."""

import functools
import gc
import itertools
import os
import signal
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench import peak_memory, ray_backend_ranks
from kubecollective_worker import ray_backend
from kubecollective_worker.backends import ALL
from kubecollective_worker.host import sockets
from kubecollective_worker.ray_backend import gloo_mesh, group_state
from tests.runtime.ray_backend.ranks import error_of, until
from tests.runtime.ray_backend.test_failures import FOREVER, total, total_error

MIB = 1 << 20


def at_message(number, before=None, after=None):
    """Act just before or after this rank starts its nth step that has a large message."""
    channel, steps = dist.group.WORLD._components.collectives.channel, itertools.count(1)
    original = channel.start

    def start(sends, receives):
        due = any(len(data) >= MIB for _, data in [*sends, *receives]) and next(steps) == number
        if due and before:
            before()
        wait = original(sends, receives)
        if due and after:
            after()
        return wait

    channel.start = start


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


def large_error(rank):
    return error_of(dist.all_reduce, torch.ones(16 * MIB))


@pytest.mark.parametrize(
    ("layout", "killed"), [("ab", 1), ("aabb", 3), ("aabb", 0), ("abcd", 2), ("ABC", 1)]
)
def test_a_rank_that_dies_among_large_messages_is_named_by_all(ranks, layout, killed):
    ranks.form(layout, timeout=FOREVER)
    ranks[killed].call(at_message, 3, None, signal_self(signal.SIGKILL))
    ranks[killed].start(large_error, killed)
    for error in ranks.each(large_error, only=set(range(len(layout))) - {killed}):
        assert f"A peer is gone: rank {killed} died" in error
    assert ranks.run(layout, total) == [len(layout)] * len(layout)


def test_a_closed_connection_that_no_notice_explains_is_named(ranks):
    def close_or_wait(rank):
        if rank:
            return dist.group.WORLD._components.transport._mesh.close()
        with mock.patch.object(group_state, "LATE_NOTICE_SECONDS", 0.1):
            return total_error(rank)

    ranks.form("ab", timeout=FOREVER)
    assert ranks.each(close_or_wait)[0] == "A peer is gone: rank 1 closed its connection."


@pytest.mark.parametrize("layout", ["abb", "ABB"])
def test_a_pod_that_stops_among_large_messages_is_named_at_the_timeout(ranks, layout):
    ranks.form(layout, timeout=FOREVER)
    ranks[0].call(lambda: dist.group.WORLD.set_timeout(timedelta(seconds=2)))
    ranks[1].call(at_message, 3, None, signal_self(signal.SIGSTOP))
    for rank in (1, 2):
        ranks[rank].start(large_error, rank)
    try:
        error = ranks[0].call(large_error, 0)
    finally:
        os.kill(ranks[1].process.pid, signal.SIGCONT)
    assert "waited in collective 1 for the pod of ranks 1-2" in error
    assert all("peer is gone: rank 0 was aborted" in ranks[rank].result() for rank in (1, 2))


def test_a_send_to_a_stopped_rank_times_out_and_one_to_a_dead_rank_names_it(ranks):
    def send(rank):
        dist.group.WORLD.set_timeout(timedelta(seconds=1 if rank else FOREVER))
        return error_of(dist.send, torch.ones(4 * MIB), 2)

    ranks.form("abc")
    os.kill(ranks[2].process.pid, signal.SIGSTOP)
    ranks[0].start(send, 0)
    try:
        assert ranks[1].call(send, 1) == "Timed out: rank 2 is not accepting messages."
    finally:
        ranks[2].kill()
    assert "A peer is gone: rank 2 died" in ranks[0].result()


@pytest.mark.parametrize("closes", [True, False], ids=["as it is", "if the mesh stayed open"])
def test_after_an_abort_nothing_writes_to_the_tensor(ranks, closes, tmp_path):
    """Rank 0 posts its receive and gives up, and only then does rank 1 send."""

    def receive_and_abort():
        mesh = sys.mesh = dist.group.WORLD._components.transport._mesh
        if not closes:
            mesh.close = lambda: None
        at_message(1, after=ray_backend.abort)
        sys.tensor = torch.zeros(MIB)
        return error_of(dist.broadcast, sys.tensor, 1)

    def send_late():
        dist.group.WORLD._state.check_collective = lambda: None  # as if Ray's notice were slow
        at_message(1, before=lambda: until((tmp_path / "aborted").exists))
        return error_of(dist.broadcast, torch.ones(MIB), 1)

    def written(expected):
        until(lambda: bool(sys.tensor.all()) == expected)
        type(sys.mesh).close(sys.mesh)
        return bool(sys.tensor.any())

    ranks.form("ab", timeout=FOREVER)
    ranks[1].start(send_late)
    assert "aborted" in ranks[0].call(receive_and_abort)
    (tmp_path / "aborted").touch()
    ranks[1].result()
    assert ranks[0].call(written, not closes) == (not closes)


@pytest.mark.parametrize("layout", ["ab", "AB"])
def test_nothing_from_an_earlier_group_on_the_same_store_arrives(ranks, layout):
    def twice(rank, path):
        store, received = dist.FileStore(path, 2), torch.zeros(MIB)
        for epoch in (1, 2):
            group = ray_backend.create(store, rank, 2, timedelta(seconds=FOREVER))
            if rank:
                group.send([torch.full((MIB,), float(epoch))], 0).wait()
            elif epoch == 2:
                group.recv([received], 1).wait()
            if epoch == 1 and rank:  # Its peer never enters this one.
                group.allreduce(torch.full((8,), 100.0))
                until(lambda state=group._state: state.entered)
            store.set(f"{epoch}/{rank}", "")
            store.wait([f"{epoch}/0", f"{epoch}/1"])
            if epoch == 1:
                group.abort()
            else:
                group.allreduce(small := torch.ones(8)).wait()
            group.shutdown()
        return received.unique().tolist(), small.unique().tolist()

    ranks.form(layout)
    assert ranks.each(twice, ranks.new_store()) == [([2], [2]), ([0], [2])]


def test_a_rank_may_exit_as_soon_as_its_own_part_has_ended(ranks):
    def send_and_exit():
        dist.broadcast(torch.ones(4 * MIB), 1)
        dist.send(torch.full((4 * MIB,), 2.0), 0)
        os._exit(0)

    def receive():
        dist.broadcast(first := torch.zeros(4 * MIB), 1)
        until(lambda: dist.group.WORLD._state.exited)
        dist.recv(second := torch.zeros(4 * MIB), 1)
        return first.unique().tolist(), second.unique().tolist()

    ranks.form("ab")
    ranks[1].start(send_and_exit)
    assert ranks[0].call(receive) == ([1], [2])


def threads_and_loops():
    gc.collect()
    own = ("ray-waiter", "ray-receiver", "ray-callbacks")
    return {each for each in threading.enumerate() if each.name in own} | set(sockets.gloo_loops())


def test_destroyed_groups_leave_no_thread_or_socket(ranks):
    def count(rank):
        before, group = threads_and_loops(), dist.new_group()
        dist.send(torch.ones(1), 1 - rank, group)
        dist.recv(torch.ones(1), 1 - rank, group)
        assert len(threads_and_loops() - before) == 5
        dist.barrier()
        dist.destroy_process_group(group)
        del group
        until(lambda: threads_and_loops() <= before)

    ranks.run("ab", count)


def test_a_profile_sees_none_of_gloos_operations_since_some_outlive_it(ranks):
    def profile(rank):
        with torch.profiler.profile() as recorded:
            for _ in range(2):
                total(rank)
        return [event.name for event in recorded.events() if event.name.startswith(("ray", "gloo"))]

    assert ranks.run("ab", profile) == [["ray:all_reduce"] * 2] * 2
    assert ranks.each(total) == [2, 2]


def test_destroying_a_group_raises_no_sigpipe(ranks):
    def destroy(rank):
        raised = []
        before = signal.signal(signal.SIGPIPE, lambda *_: raised.append(rank))
        for _ in range(5):
            group = dist.new_group()
            for turn in range(2):
                if turn == rank:
                    dist.destroy_process_group(group)
                dist.barrier()
        signal.signal(signal.SIGPIPE, before)
        return raised

    assert ranks.run("ab", destroy) == [[], []]


def test_a_thread_that_gloo_forgets_in_the_middle_of_a_message_ends_by_itself(ranks):
    def post(method, peer, tensor):
        mesh = dist.group.WORLD._components.transport._mesh
        return method(mesh, peer, gloo_mesh.Tag.COLLECTIVE, memoryview(tensor.numpy()).cast("B"))

    def receive_a_part():
        assert threads_and_loops() - sys.before
        tensor, waiter = (
            torch.zeros(64 * MIB),
            dist.group.WORLD._components.transport._mesh.new_waiter(),
        )
        dist.barrier()
        with mock.patch.object(gloo_mesh, "outlasting", return_value=3):
            waiter.watch([post(gloo_mesh.Mesh.receive, 1, tensor)], FOREVER)
        until(lambda: tensor[0])
        ray_backend.abort()
        dist.destroy_process_group()
        until(lambda: threads_and_loops() <= sys.before)

    def send():
        tensor = torch.ones(64 * MIB)
        dist.barrier()
        post(gloo_mesh.Mesh.send, 0, tensor).wait(3)

    ranks[0].call(lambda: setattr(sys, "before", threads_and_loops()))
    ranks.form("ab")
    ranks[1].start(send)
    ranks[0].call(receive_a_part)
    ranks[1].result()


@pytest.mark.parametrize("layout", ["ab", "AB"])
def test_the_callback_of_a_receive_may_send(ranks, layout):
    def answer(rank):
        def reply(_):
            dist.send(question + 10, 1 - rank, tag=1)

        question, answered = torch.zeros(1), torch.zeros(1)
        replied = dist.irecv(question, 1 - rank).get_future().then(reply)
        dist.barrier()
        dist.send(torch.tensor([float(rank)]), 1 - rank)
        dist.recv(answered, 1 - rank, tag=1)
        replied.wait()
        return answered.item()

    ranks.form(layout, timeout=30)
    assert ranks.each(answer) == [10, 11]


def test_a_forked_child_leaves_the_parents_connections_alone(ranks):
    def fork(rank):
        if not (child := os.fork()):
            gc.collect()
            os._exit(0 if "forked" in total_error(rank) else 1)
        return os.waitpid(child, 0)[1], total(rank)

    assert ranks.run("ab", fork) == [(0, 2)] * 2


def test_an_independent_group_with_any_timeout_outlives_an_abort_of_the_default_one(ranks):
    def abort_default_group(rank, path):
        link = ray_backend.create(dist.FileStore(path, 2), rank, 2, timedelta(days=200 * 365))
        for backend in ALL:
            backend.abort_named_groups()
        link.allreduce(tensor := torch.ones(1)).wait()
        link.shutdown()
        return link.transport, tensor.item(), "aborted" in total_error(rank)

    assert ranks.run("ab", abort_default_group, ranks.new_store()) == [("Gloo", 2, True)] * 2


@pytest.mark.parametrize("layout", ["aabb", "AAB"])
def test_memory_does_not_grow_with_the_tensor(ranks, layout):
    def extra(rank):
        calls = ray_backend_ranks.operations(96 * MIB)
        del calls["send and back"]
        whole = [torch.ones(12 * MIB) for _ in range(2)]
        calls["a copy"] = lambda _: dist.group.WORLD.allreduce_coalesced(whole).wait()
        return [
            kind
            for kind, call in calls.items()
            if peak_memory.extra_bytes(functools.partial(call, None)) > 48 * MIB
        ]

    assert ranks.run(layout, extra) == [["a copy"]] * len(layout)
