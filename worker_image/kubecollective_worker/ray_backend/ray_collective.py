"""Adapts the backend to `ray.util.collective`, for groups of the user's own actors."""

import time
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from .process_group import RayProcessGroup
from .rendezvous import Meeting, join
from .rendezvous_store import RendezvousStore

_RENDEZVOUS_SECONDS = 120.0


def register() -> None:
    try:
        from ray.util.collective import backend_registry, types
    except ImportError:
        return  # this Ray takes no backends but its own
    if not hasattr(types.Backend, "RAY"):
        backend_registry.register_collective_backend("RAY", RayGroup)


class RayGroup(BaseGroup):  # type: ignore[misc]
    """A `ray.util.collective` group over a `RayProcessGroup`.

    Ray wraps each tensor argument in a list. NumPy and CuPy arrays are changed in place.
    """

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        store = _rendezvous_store(f"kubecollective-rendezvous-{group_name}", world_size, rank)

        def exchange(step: str, value: Any) -> Any:
            return ray.get(store.exchange.remote(step, rank, value), timeout=_RENDEZVOUS_SECONDS)

        meeting = self._meeting = Meeting(exchange, _GlooStore(store))  # torch keeps it weakly
        try:
            self._group = RayProcessGroup(None, join(meeting, rank, _RENDEZVOUS_SECONDS))
            self._group.setGroupName(group_name)
            self.barrier()  # after this, no rank needs the store
        finally:
            if rank == 0:
                ray.kill(store)
        self.barrier()  # after this, the next group of this name cannot find the old store
        self._group.set_timeout(dist.default_pg_timeout)

    @classmethod
    def backend(cls) -> str:
        return "RAY"

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._group.shutdown()

    def barrier(self, barrier_options: Any = None) -> None:
        self._group.barrier(_blocking(dist.BarrierOptions()))

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        opts = _blocking(dist.AllreduceOptions(), allreduce_options)
        self._group.allreduce(_tensors(tensor), opts)

    def reduce(self, tensor: Any, reduce_options: Any = None) -> None:
        self._group.reduce(_tensors(tensor), _blocking(dist.ReduceOptions(), reduce_options))

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        opts = _blocking(dist.BroadcastOptions(), broadcast_options)
        self._group.broadcast(_tensors(tensor), opts)

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        opts = _blocking(dist.distributed_c10d.AllgatherOptions())
        self._group.allgather([_tensors(tensor_list[0])], _tensors(tensor), opts)

    def reducescatter(
        self, tensor: Any, tensor_list: Any, reducescatter_options: Any = None
    ) -> None:
        opts = _blocking(dist.ReduceScatterOptions(), reducescatter_options)
        self._group.reduce_scatter(_tensors(tensor), [_tensors(tensor_list[0])], opts)

    def send(self, tensor: Any, send_options: Any) -> None:
        self._group.send(_tensors(tensor), send_options.dst_rank).wait()

    def recv(self, tensor: Any, recv_options: Any) -> None:
        self._group.recv(_tensors(tensor), recv_options.src_rank).wait()


class _GlooStore(dist.Store):  # type: ignore[misc]
    """The part of a c10d store with which Gloo connects."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self._actor = actor

    def set(self, key: str, value: bytes) -> None:
        self._actor.put.remote(key, value)

    def get(self, key: str) -> Any:
        try:
            return ray.get(self._actor.get.remote(key), timeout=_RENDEZVOUS_SECONDS)
        except ray.exceptions.RayError as error:
            raise RuntimeError(f"a rank did not publish its address: {error}") from error

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        """Nothing to do: `get` waits."""


def _rendezvous_store(name: str, world_size: int, rank: int) -> Any:
    """Start the named store actor on rank 0, and wait for it on the other ranks."""
    if rank == 0:
        return ray.remote(num_cpus=0)(RendezvousStore).options(name=name).remote(world_size)
    deadline = time.monotonic() + _RENDEZVOUS_SECONDS
    while time.monotonic() < deadline:
        try:
            return ray.get_actor(name)
        except ValueError:
            time.sleep(0.02)
    raise RuntimeError("Timed out: rank 0 did not join.")


def _blocking(opts: Any, ray_options: Any = None) -> Any:
    opts.asyncOp = False
    if hasattr(ray_options, "reduceOp"):
        opts.reduceOp = getattr(dist.ReduceOp, ray_options.reduceOp.name)
    if hasattr(ray_options, "root_rank"):
        opts.rootRank = ray_options.root_rank
    return opts


def _tensors(arrays: Any) -> list[torch.Tensor]:
    return [each if isinstance(each, torch.Tensor) else torch.from_dlpack(each) for each in arrays]
