"""Sends pickled values with the few collectives that NCCL, Gloo and the ray backend all have.

Each call starts with an all-gather of fixed size, in which every rank says what it is calling and
how much it will send. NCCL and Gloo compare nothing, and would give garbage to ranks that differ.
A rank's row has the same length in a group of any size, so its cost grows only with the ranks.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kubecollective_worker.ray_backend import agreement
from kubecollective_worker.ray_backend.segment import HEADER_BYTES

from . import serialization

T = TypeVar("T")
NO_VALUE: Any = object()  # in place of a value, for a rank that is sent nothing
_TAG = 0x6B63  # keeps these messages apart from the user's own tensors
_ROW = struct.Struct(f"<{HEADER_BYTES}sq")


class ValueExchange:
    """Collectives on Python values over one process group.

    It calls the group's own methods, which also work on a group that torch has not registered.
    """

    def __init__(self, group: Any) -> None:
        if group is None and not dist.is_initialized():
            raise RuntimeError(
                "There is no group here. Call this inside a rank, or after init_process_group."
            )
        self.group = dist.group.WORLD if group is None else group
        if isinstance(self.group, int):
            raise ValueError("This rank is not a member of that group.")
        self.rank: int = self.group.rank()
        self.size: int = self.group.size()
        device_types, host = getattr(self.group, "_device_types", ()), torch.device("cpu")
        self.device = device_types[0] if device_types and host not in device_types else host

    def agree(
        self, call: str, prepare: Callable[[], T], number: Callable[[T], int] = lambda _: 0
    ) -> tuple[T, list[int]]:
        """Run `prepare`, and raise on every rank unless all succeeded and made the same `call`.

        Return what `prepare` returned, and each rank's `number` of it.
        """
        own_number, failure = 0, None
        try:
            prepared = prepare()
            own_number = number(prepared)
        except Exception as error:  # still join the all-gather, so that the others raise too
            failure, call = error, f"{call}, which failed: {type(error).__name__}: {error}"
        mine = bytearray(_ROW.pack(agreement.header(call), own_number))
        gathered = self._all_gather(torch.frombuffer(mine, dtype=torch.uint8).to(self.device))
        rows = list(_ROW.iter_unpack(serialization.to_bytes(gathered.flatten())))
        if failure:
            raise failure
        calls = agreement.ranks_by_header(range(self.size), [header for header, _ in rows])
        if len(calls) > 1:
            raise agreement.disagreement("a collective", calls)
        return prepared, [each for _, each in rows]

    def broadcast(self, value: Any, source: int) -> Any:
        def prepare() -> torch.Tensor:
            return self._pack(value if self.check_rank(source) == self.rank else NO_VALUE)

        packed, sizes = self.agree(f"broadcast(from rank {source})", prepare, len)
        if self.rank != source:
            packed = self._empty(sizes[source])
        options = dist.BroadcastOptions()
        options.rootRank = source
        self.group.broadcast([packed], options).wait()
        return serialization.unpack(packed)

    def all_gather(self, call: str, value: Any) -> list[Any]:
        packed, sizes = self.agree(call, lambda: self._pack(value), len)
        rows = self._all_gather(torch.nn.functional.pad(packed, (0, max(sizes) - len(packed))))
        return [serialization.unpack(row) for row in rows]

    def gather(self, call: str, value: Any, destination: int) -> list[Any] | None:
        def prepare() -> torch.Tensor:
            self.check_rank(destination)
            return self._pack(value)

        packed, sizes = self.agree(f"{call}(to rank {destination})", prepare, len)
        send_sizes = [len(packed) if rank == destination else 0 for rank in range(self.size)]
        if self.rank != destination:
            self._all_to_all(packed, send_sizes, [0] * self.size)
            return None
        return _unpack_each(self._all_to_all(packed, send_sizes, sizes), sizes)

    def all_to_all(self, call: str, outgoing: Callable[[], Sequence[Any]]) -> list[Any]:
        """Send one value to each rank, and return the one from each."""
        packed, _ = self.agree(call, lambda: [self._pack(value) for value in outgoing()])
        send_sizes, one_each = [len(each) for each in packed], [1] * self.size
        announced = torch.tensor(send_sizes, device=self.device)
        recv_sizes = self._all_to_all(announced, one_each, one_each).tolist()
        return _unpack_each(self._all_to_all(torch.cat(packed), send_sizes, recv_sizes), recv_sizes)

    def send(self, value: Any, destination: int) -> None:
        packed = self._pack(value)
        for tensor in (torch.tensor([len(packed)], device=self.device), packed):
            self.group.send([tensor], self._check_peer(destination), _TAG).wait()

    def recv(self, source: int) -> Any:
        size = torch.empty(1, dtype=torch.int64, device=self.device)
        self.group.recv([size], self._check_peer(source), _TAG).wait()
        packed = self._empty(int(size))
        self.group.recv([packed], source, _TAG).wait()
        return serialization.unpack(packed)

    def check_rank(self, rank: int) -> int:
        if not isinstance(rank, int) or not 0 <= rank < self.size:
            raise ValueError(f"There is no rank {rank!r}: use 0 to {self.size - 1}.")
        return rank

    def check_one_per_rank(self, values: Sequence[T] | None) -> Sequence[T]:
        if values is None or len(values) != self.size:
            given = "None" if values is None else len(values)
            raise ValueError(f"Give one value for each of the {self.size} ranks, not {given}.")
        return values

    def _check_peer(self, rank: int) -> int:
        if self.check_rank(rank) == self.rank:
            raise ValueError(f"Rank {rank} cannot exchange a value with itself.")
        return rank

    def _all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = self._empty(self.size * len(tensor)).view(self.size, -1)
        options = dist.distributed_c10d.AllgatherOptions()
        options.asyncOp = False
        if work := self.group.allgather([list(rows)], [tensor], options):
            work.wait()
        return rows

    def _all_to_all(
        self, tensor: torch.Tensor, send_sizes: list[int], recv_sizes: list[int]
    ) -> torch.Tensor:
        into = tensor.new_empty(sum(recv_sizes))
        all_to_all = getattr(self.group, "all_to_all_single", None) or self.group.alltoall_base
        all_to_all(into, tensor, recv_sizes, send_sizes, dist.AllToAllOptions()).wait()
        return into

    def _pack(self, value: Any) -> torch.Tensor:
        return self._empty(0) if value is NO_VALUE else serialization.pack(value, self.device)

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _unpack_each(joined: torch.Tensor, sizes: list[int]) -> list[Any]:
    return [serialization.unpack(each) if len(each) else NO_VALUE for each in joined.split(sizes)]
