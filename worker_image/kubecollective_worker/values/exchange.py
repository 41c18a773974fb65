"""Sends pickled values with the few collectives that NCCL, Gloo and the ray backend all have.

Each call starts with an all-gather of fixed size, in which every rank says what it is calling and
how much it will send. NCCL and Gloo compare nothing, and would give garbage to ranks that differ.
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
        self,
        call: str,
        prepare: Callable[[], T],
        numbers: Callable[[T], Sequence[int]] = lambda _: (),
    ) -> tuple[T, list[Sequence[int]]]:
        """Run `prepare`, and raise on every rank unless all succeeded and made the same `call`.

        Return what `prepare` returned, and each rank's `numbers` of it: at most one for each rank.
        """
        row, failure = struct.Struct(f"<{HEADER_BYTES}s{self.size}q"), None
        own_numbers = [0] * self.size
        try:
            prepared = prepare()
            given = numbers(prepared)
            own_numbers[: len(given)] = given
        except Exception as error:  # still join the all-gather, so that the others raise too
            failure, call = error, f"{call}, which failed: {type(error).__name__}: {error}"
        mine = bytearray(row.pack(agreement.header(call), *own_numbers))
        gathered = self._all_gather(torch.frombuffer(mine, dtype=torch.uint8).to(self.device))
        rows = list(row.iter_unpack(serialization.to_bytes(gathered.flatten())))
        if failure:
            raise failure
        calls = agreement.ranks_by_header(range(self.size), [each[0] for each in rows])
        if len(calls) > 1:
            raise agreement.disagreement("a collective", calls)
        return prepared, [each[1:] for each in rows]

    def broadcast(self, value: Any, source: int) -> Any:
        def prepare() -> torch.Tensor:
            return self._pack(value if self.check_rank(source) == self.rank else NO_VALUE)

        packed, sizes = self.agree(f"broadcast(from rank {source})", prepare, _length)
        if self.rank != source:
            packed = self._empty(sizes[source][0])
        options = dist.BroadcastOptions()
        options.rootRank = source
        self.group.broadcast([packed], options).wait()
        return serialization.unpack(packed)

    def all_gather(self, call: str, value: Any) -> list[Any]:
        packed, sizes = self.agree(call, lambda: self._pack(value), _length)
        padding = max(size[0] for size in sizes) - len(packed)
        rows = self._all_gather(torch.nn.functional.pad(packed, (0, padding)))
        return [serialization.unpack(row) for row in rows]

    def gather(self, call: str, value: Any, destination: int) -> list[Any] | None:
        def outgoing() -> list[Any]:
            self.check_rank(destination)
            return [value if rank == destination else NO_VALUE for rank in range(self.size)]

        values = self.all_to_all(f"{call}(to rank {destination})", outgoing)
        return values if self.rank == destination else None

    def all_to_all(self, call: str, outgoing: Callable[[], Sequence[Any]]) -> list[Any]:
        """Send one value to each rank, and return the one from each."""
        packed_values, sizes = self.agree(
            call,
            lambda: [self._pack(value) for value in outgoing()],
            lambda packed: [len(each) for each in packed],
        )
        recv_sizes = [row[self.rank] for row in sizes]
        into, send_sizes = self._empty(sum(recv_sizes)), list(sizes[self.rank])
        all_to_all_single = (
            getattr(self.group, "all_to_all_single", None) or self.group.alltoall_base
        )
        all_to_all_single(
            into, torch.cat(packed_values), recv_sizes, send_sizes, dist.AllToAllOptions()
        ).wait()
        return [
            serialization.unpack(each) if len(each) else NO_VALUE for each in into.split(recv_sizes)
        ]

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

    def _pack(self, value: Any) -> torch.Tensor:
        return self._empty(0) if value is NO_VALUE else serialization.pack(value, self.device)

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _length(packed: torch.Tensor) -> list[int]:
    return [len(packed)]
