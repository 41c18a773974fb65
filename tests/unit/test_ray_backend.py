"""The ray backend's pure decisions."""

import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from kubecollective_worker import ray_backend
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.ray_backend import agreement, ipc, segment
from kubecollective_worker.ray_backend.group_state import GroupState, PeerExit
from kubecollective_worker.ray_backend.layout import Layout
from kubecollective_worker.ray_backend.tree import tree


@pytest.mark.parametrize("pods", range(2, 35))
def test_the_tree_merges_every_pod_once_and_in_order(pods):
    def below(pod):
        children = tree(pod, pods)[0]
        assert all(tree(child, pods)[1:] == (pod, False) for child in children)
        return [pod, *(each for child in children for each in below(child))]

    _, other, is_top_pair = tree(0, pods)
    assert is_top_pair and tree(other, pods)[1:] == (0, True)
    assert below(0) + below(other) == list(range(pods))


def test_ranks_of_one_pod_need_not_be_adjacent():
    layout = Layout("babcb", rank=2)
    assert layout.pods == [[0, 2, 4], [1], [3]]
    assert (layout.pod, layout.index, layout.multi_pod) == (0, 1, True)


@pytest.mark.parametrize("completed", [3, None])
def test_an_exit_fails_only_the_collectives_that_the_rank_missed(completed):
    state = GroupState(rank=0, timeout=1)
    state.entered = 3
    state.record_exit(1, PeerExit(completed, "died"))
    state.check_collective()
    state.entered = 4
    with pytest.raises(RuntimeError, match="peer is gone: rank 1 died"):
        state.check_collective()


def test_long_calls_that_differ_only_at_the_end_have_different_headers():
    first, second = (agreement.header("x" * 1000 + end) for end in "ab")
    assert first != second and len(first) == len(agreement.header("barrier"))


def test_consecutive_ranks_are_named_as_ranges():
    assert [name_ranks([3]), name_ranks([5, 0, 2, 1])] == ["rank 3", "ranks 0-2, 5"]


def test_a_collective_counts_once_it_is_queued_but_not_on_a_broken_group():
    group = ray_backend.create(dist.HashStore(), 0, 1, timedelta(seconds=30))
    try:
        with group._pending.lock:  # Keeps the queue's thread from starting it.
            work = group.allreduce(torch.ones(1))
            assert group.progress() == (1, 0)
        work.wait()
        assert group.progress() == (1, 1)
        group.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            group.allreduce(torch.ones(1)).wait()
        assert group.progress() == (1, 1)
    finally:
        group.shutdown()


def test_of_two_exits_that_are_seen_at_once_the_death_comes_before_the_failure_that_it_caused():
    descriptor = segment.allocate(3, multi_pod=False)
    shared = segment.Segment(descriptor, 3, multi_pod=False)
    pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(3)]
    readers, writers = zip(*pairs, strict=True)
    inbox = ipc.Inbox(ipc.SharedResources(range(3), 0, shared, writers), readers[0], [1, 2])
    shared.regions[1].counters[segment.STATE] = segment.BROKEN
    for reader in readers[1:]:
        reader.close()
    assert inbox.wait(0) == [2, 1]
    os.close(descriptor)
