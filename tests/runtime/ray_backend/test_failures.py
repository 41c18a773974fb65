"""Mismatched calls, deaths, aborts and a full /dev/shm raise, and never corrupt data or hang."""

import os
import subprocess
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hack import syscalls
from kubecollective_worker import ray_backend
from tests.runtime.ray_backend.ranks import Ranks, error_of, join, leave, until

FOREVER = 600  # longer than any test waits, so a timeout cannot be mistaken for detection


def total(rank):
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    return tensor.item()


def total_error(rank):
    return error_of(total, rank)


def entered(count):
    return lambda: all(pair[0] == count for pair in ray_backend.progress().values())


MISMATCHED_CALLS = {
    "all_reduce(MAX, 4 x float32)": lambda t: dist.all_reduce(t, dist.ReduceOp.MAX),
    "all_reduce(SUM, 4 x int32)": lambda t: dist.all_reduce(t.int()),
    "all_reduce(SUM, 5 x float32)": lambda t: dist.all_reduce(torch.ones(5)),
    "all_reduce(SUM, 900000 x float32)": lambda t: dist.all_reduce(torch.ones(900_000)),
    "broadcast(4 x float32, from rank 0)": lambda t: dist.broadcast(t, 0),
    "barrier": lambda t: dist.barrier(),
    "all_reduce, which is invalid: cannot use ReduceOp.BAND": lambda t: dist.all_reduce(
        t, dist.ReduceOp.BAND
    ),
    "all_gather, which is invalid: needs a list of 4 tensors": lambda t: dist.all_gather([t], t),
}


@pytest.mark.parametrize("layout", ["aaaa", "aabb", "aabc", "AABC"])
def test_mismatched_calls_are_named_on_every_rank_and_leave_the_group_usable(ranks, layout):
    def disagree(rank, mismatched):
        tensor = torch.ones(4)
        message = error_of(MISMATCHED_CALLS[mismatched] if rank == 3 else dist.all_reduce, tensor)
        return message, tensor.tolist()

    ranks.form(layout)
    for mismatched in MISMATCHED_CALLS:
        for message, values in ranks.each(disagree, mismatched):
            assert (
                f"ranks 0-2 called all_reduce(SUM, 4 x float32); rank 3 called {mismatched}"
                in message
            )
            assert values == [1, 1, 1, 1]
        assert ranks.each(total) == [4] * 4


@pytest.mark.parametrize("layout", ["aaa", "aab", "AAB"])
def test_sizes_that_do_not_match_are_named(ranks, layout):
    def scatter(rank):
        parts = [torch.ones(2)] * 3 if rank == 0 else None
        return error_of(dist.scatter, torch.empty(3 if rank == 2 else 2), parts, 0)

    def message(rank):
        if rank == 1:
            return error_of(dist.send, torch.ones(2), 2)
        return error_of(dist.recv, torch.empty(2, dtype=torch.int32), 1)

    for error in ranks.run(layout, scatter):
        assert "rank 0 sends 8 bytes to rank 2, which expects 12" in error
    sent, received = ranks.each(message, only=[1, 2])
    assert sent is None
    assert "rank 1 sent 2 x float32, but rank 2 expected 2 x int32" in received


@pytest.mark.parametrize(
    ("layout", "killed"), [("aaa", 0), ("aabb", 3), ("aabb", 2), ("AABB", 3), ("AABB", 2)]
)
def test_killing_a_rank_unblocks_the_others_which_can_form_again(ranks, layout, killed):
    def fork_a_child(rank):  # as a DataLoader does; it must not keep the rank's sockets open
        if not (child := os.fork()):
            time.sleep(FOREVER)
        return child

    ranks.form(layout, timeout=FOREVER)
    (child,) = ranks.each(fork_a_child, only=[killed])
    survivors = [rank for rank in range(len(layout)) if rank != killed]
    try:
        for rank in survivors[1:]:
            ranks[rank].start(total_error, rank)
        ranks[survivors[0]].start(lambda: error_of(dist.recv, torch.empty(1), killed))
        os.kill(ranks[killed].process.pid, 9)
        for rank in survivors:
            assert f"peer is gone: rank {killed} died" in ranks[rank].result()
    finally:
        os.kill(child, 9)
    ranks[killed].kill()
    assert ranks.run(layout, total) == [len(layout)] * len(layout)


@pytest.mark.parametrize("layout", ["aaa", "aab", "AAB"])
def test_an_abort_unblocks_the_rank_and_its_peers(ranks, layout):
    def abort_when_blocked(rank):
        seen = []

        def watch():
            until(entered(2))
            seen.extend(ray_backend.progress().values())
            ray_backend.abort()

        threading.Thread(target=watch).start()
        return total_error(rank), total_error(rank), seen

    ranks.form(layout, timeout=FOREVER)
    ranks.each(total)
    ranks[2].start(total_error, 2)
    ((blocked, later, seen),) = ranks.each(abort_when_blocked, only=[0])
    assert "peer is gone" in blocked and "peer is gone" in later
    assert seen == [(2, 1)]
    assert "peer is gone: rank 0 was aborted" in ranks[2].result()
    assert "peer is gone" in ranks[1].call(total_error, 1)


def test_a_timeout_names_the_absent_rank_and_waiting_for_it_costs_little(ranks):
    def time_out(rank):
        dist.group.WORLD.set_timeout(timedelta(seconds=3 if rank == 0 else FOREVER))
        before = time.process_time()
        return total_error(rank), time.process_time() - before

    ranks.form("aaa")
    (second, _), (first, used) = ranks.each(time_out, only=[2, 0])
    assert "waited in collective 1 for rank 1, which did not enter it" in first
    assert "peer is gone" not in first and "peer is gone" in second
    assert used < 0.75


@pytest.mark.parametrize("layout", ["aabb", "AABB"])
def test_ranks_can_still_send_and_receive_after_their_leaders_leave(ranks, layout):
    def send_and_receive(rank):
        tensor = torch.full((700_000,), float(rank))
        if rank == 1:
            dist.send(tensor, 3)
            leave(rank)
            return 1
        assert dist.recv(tensor) == 1
        return tensor.mean().item()

    ranks.run(layout, total)
    ranks.each(leave, only=[0, 2])  # the leaders
    assert ranks.each(send_and_receive, only=[1, 3]) == [1, 1]
    assert "left the group" in ranks[3].call(total_error, 3)


def test_the_error_reaches_the_caller_through_ddp(ranks):
    def step(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        return error_of(loss.backward) if rank == 0 else ray_backend.abort()

    assert "peer is gone: rank 1" in ranks.run("aa", step)[0]


def test_a_full_dev_shm_is_an_error_and_no_memory_outlives_a_group(two_ray_nodes):
    def with_a_small_dev_shm():
        syscalls.unshare(syscalls.CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "/dev/shm"], check=True)

    def enter_namespace(rank, pid):
        import ctypes

        with open(f"/proc/{pid}/ns/mnt") as namespace:
            syscalls.unshare(0x200)  # CLONE_FS, which setns needs in a process with threads
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def used():
        status = os.statvfs("/dev/shm")
        return status.f_blocks - status.f_bfree

    pool = Ranks()
    try:
        observer = pool[9]
        observer.call(with_a_small_dev_shm)
        pool.each(enter_namespace, observer.process.pid, only=range(4))

        def try_four(rank, path):
            return error_of(join, rank, "aaaa", path, "ray", 60)

        for error in pool.each(try_four, pool.new_store(), only=range(4)):
            assert "cannot take 5.0 MiB from /dev/shm (No space left on device)" in error

        pool.run("aa", total)
        assert observer.call(used) > 0
        assert observer.call(os.listdir, "/dev/shm") == []
        pool.each(leave)
        assert observer.call(used) == 0

        pool.run("aa", total)
        pool[0].kill()
        pool[1].kill()
        until(lambda: observer.call(used) == 0)
    finally:
        pool.close()
