"""Standalone communicators beside the default one, with two ranks in plain processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.process_groups.communicator import Communicator

BACKENDS = ("gloo", "ray")


def test_standalone_and_default_groups_outlive_each_other(tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(90) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def both_ranks(side, rank):
    epochs = iter(range(1, 100))

    def form(backend, standalone):
        # A standalone group has the ranks in reverse, so that a mix-up shows.
        own, epoch = 1 - rank if standalone else rank, next(epochs)
        info = RankInfo("role", backend, epoch, own, 2, own, 2, 0, 1, "127.0.0.1")
        communicator = Communicator(info, standalone=standalone)
        if own == 0:
            side.set(f"port{epoch}", str(communicator.open_store().port))
        communicator.join(Address("127.0.0.1", int(side.get(f"port{epoch}"))), 30)
        communicator.verify(measure=False)
        return communicator

    def works(group):
        value = torch.tensor([group.rank() + 1])
        dist.broadcast(value, src=1, group=group)
        dist.all_reduce(value, group=group)
        assert value.item() == 4
        dist.barrier(group=group)

    def is_freed(communicator, group):
        """Rank 0 waits for a peer that never comes, until its own process aborts it."""
        step = f"freed{next(epochs)}"
        if rank == 0:
            entered = threading.Event()

            def block():
                work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
                entered.set()
                work.wait()

            with ThreadPoolExecutor() as pool:
                blocked = pool.submit(block)
                assert entered.wait(10)
                communicator.abort()
                with pytest.raises(RuntimeError):
                    blocked.result(10)
            side.set(step, "")
        side.wait([step])
        communicator.abort()
        communicator.leave()

    links = [form(backend, standalone=True) for backend in BACKENDS]
    for backend in BACKENDS:
        for link in links:
            works(link.group)
            assert dist.get_backend(link.group) == link.info.backend
        default = form(backend, standalone=False)
        subgroup = dist.new_group([0, 1])
        doomed = form(backend, standalone=True)
        is_freed(doomed, doomed.group)
        for group in (default.group, subgroup, *(link.group for link in links)):
            works(group)
        is_freed(default, subgroup)
        assert not dist.is_initialized()
    for link in links:
        works(link.group)
        link.leave()
    assert not dist.distributed_c10d._world.pg_map


if __name__ == "__main__":
    both_ranks(dist.FileStore(sys.argv[1], 2), int(sys.argv[2]))
