"""Reads one snapshot: from this pod's memory where it can, and otherwise from other pods."""

from __future__ import annotations

import ctypes
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    Metadata,
    ReadItem,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import TensorProperties

from kubecollective_worker.contracts.snapshots import Manifest, PartId, StoreError
from kubecollective_worker.rank.state.staging import Mapped
from kubecollective_worker.snapshot_store.client import FAILURES, StoreClient, answer

_GIB = 1 << 30


class Item(NamedTuple):
    """A tensor or one shard of it, as a manifest lists it."""

    name: str
    dtype_name: str
    shape: Sequence[int]
    #: Where the shard lies in the tensor.
    offsets: Sequence[int]
    sizes: Sequence[int]

    @classmethod
    def planned(cls, item: WriteItem) -> Item:
        data = item.tensor_data
        return cls(
            item.index.fqn,
            str(data.properties.dtype),
            data.size,
            data.chunk.offsets,
            data.chunk.sizes,
        )

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor) -> Item:
        return cls(name, str(tensor.dtype), tensor.shape, [0] * tensor.dim(), tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name.removeprefix("torch."))


class Located(NamedTuple):
    """A part, and the stores that have it, in the order in which to ask them."""

    part: PartId
    manifest: Manifest
    stores: Sequence[StoreClient]


class Reader:
    """A `loading.Source`."""

    def __init__(self, parts: Sequence[Located], rank: int) -> None:
        self.world_size, self.metadata = len(parts), Metadata({})
        self._parts, self._rank = parts, rank
        #: By a shard's name and offsets: the rank whose part has it, and its number there.
        self._places: dict[tuple[str, tuple[int, ...]], tuple[int, int]] = {}
        tensors = self.metadata.state_dict_metadata
        for owner, located in enumerate(parts):
            for number, item in enumerate(Item(*fields) for fields in located.manifest.items):
                if item.name not in tensors:
                    properties = TensorProperties(item.dtype)
                    tensors[item.name] = TensorStorageMetadata(
                        properties, torch.Size(item.shape), []
                    )
                chunk = ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
                tensors[item.name].chunks.append(chunk)
                self._places[item.name, tuple(item.offsets)] = (owner, number)

    def read(self, planner: DefaultLoadPlanner) -> None:
        wanted: dict[int, dict[int, list[ReadItem]]] = defaultdict(lambda: defaultdict(list))
        for each in planner.create_local_plan().items:
            owner, number = self._places[each.storage_index.fqn, tuple(each.storage_index.offset)]
            wanted[owner][number].append(each)
        # Each rank begins at another part, so that they do not all ask one pod at once.
        for owner in sorted(wanted, key=lambda owner: (owner - self._rank) % self.world_size):
            _read_part(self._parts[owner], wanted[owner], planner)


def _read_part(
    located: Located, wanted: Mapping[int, list[ReadItem]], planner: DefaultLoadPlanner
) -> None:
    """A shard is checked before any of it is written to the script's tensors."""
    missing = {
        number: [_Piece(planner.resolve_tensor(each), each) for each in wanted[number]]
        for number in sorted(wanted)
    }
    errors = []
    for store in located.stores:
        try:
            return (_from_peer if store.address else _from_own_pod)(store, located, missing)
        except FAILURES as error:
            errors.append(f"{store.address or 'this pod'}: {error}")
    raise StoreError(f"the part of rank {located.part.rank} cannot be read: {'; '.join(errors)}")


class _Piece(NamedTuple):
    destination: torch.Tensor
    wanted: ReadItem

    def copy_from(self, shard: torch.Tensor) -> None:
        corner = zip(self.wanted.storage_offsets, self.wanted.lengths, strict=True)
        self.destination.copy_(shard[tuple(slice(at, at + length) for at, length in corner)])

    def has_the_bytes_of(self, shard: torch.Tensor) -> bool:
        """Whether it is all of the shard, laid out alike."""
        own = self.destination
        plain = own.is_cpu and own.is_contiguous() and not (own.is_conj() or own.is_neg())
        return bool(plain and (own.shape, own.dtype) == (shard.shape, shard.dtype))


def _from_own_pod(store: StoreClient, located: Located, missing: dict[int, list[_Piece]]) -> None:
    with open(store.open(located.part, list(missing)), "rb") as file:
        buffer = Mapped(file.fileno(), writable=False)
        for number, pieces in missing.items():
            item = Item(*located.manifest.items[number])
            start, length = located.manifest.extents[number]
            shard = buffer.tensor(start, torch.Size(item.sizes), item.dtype)
            for piece in pieces:
                if piece.has_the_bytes_of(shard):  # Reading takes half as long as mapping.
                    memory = (ctypes.c_char * length).from_address(piece.destination.data_ptr())
                    _read_at(file.fileno(), start, memoryview(memory))
                else:
                    piece.copy_from(shard)


def _read_at(descriptor: int, start: int, into: memoryview) -> None:
    """Linux reads less than 2 GiB at a time."""
    for offset in range(0, len(into), _GIB):
        piece = into[offset : offset + _GIB]
        if os.preadv(descriptor, [piece], start + offset) != len(piece):
            raise StoreError("its memory has ended early")


def _from_peer(store: StoreClient, located: Located, missing: dict[int, list[_Piece]]) -> None:
    """It needs memory for the largest shard. What it has read is no longer `missing`."""
    manifest, numbers = located.manifest, list(missing)
    space = memoryview(bytearray(max(manifest.extents[number][1] for number in numbers)))
    with store.request("read", located.part, numbers) as connection:
        answer(connection)
        for number in numbers:
            item, data = Item(*manifest.items[number]), space[: manifest.extents[number][1]]
            connection.receive_bytes(data, manifest.checksums[number])
            for piece in missing.pop(number):
                piece.copy_from(torch.frombuffer(data, dtype=item.dtype).view(item.sizes))
