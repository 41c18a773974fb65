"""Compares the ranks' models, and decides who sends what. Every rank works out the same."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kubecollective_worker.contracts.ranks import name_ranks

Shape = tuple[int, ...]

_ALIGNMENT = 16  # enough to view a bucket's bytes as any dtype
_MAX_LISTED = 8


class Block(NamedTuple):
    """A rectangular part of a tensor."""

    offset: Shape
    shape: Shape


class Entry(NamedTuple):
    """What a rank says of one name in its model."""

    #: Of the whole tensor.
    shape: Shape
    #: As a sender will send it, or as a receiver holds it.
    dtype: torch.dtype
    #: The first name of the same tensor, which differs for tied weights.
    first_name: str
    #: The parts that this rank holds.
    blocks: tuple[Block, ...]


Entries = Mapping[str, Entry]


class Source(NamedTuple):
    """A rank that holds weights."""

    #: The rank in the link that sends them.
    sender: int
    #: If they are first gathered from outside the link, the holder's rank in `gather_over`.
    holder: int | None = None

    def __str__(self) -> str:
        if self.holder is None:
            return f"the link's rank {self.sender}"
        return f"rank {self.holder} of gather_over"


class Piece(NamedTuple):
    """A part of a tensor that fits in a bucket."""

    name: str
    dtype: torch.dtype
    block: Block
    #: The source's own `first_name` for the tensor, and its block that this is cut from.
    held_as: str
    within: Block
    #: Where its bytes lie in its message.
    start: int
    end: int


@dataclass
class Message:
    """What goes from one source to all receivers at once."""

    source: Source
    pieces: list[Piece] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.pieces[-1].end if self.pieces else 0


class Plan:
    """The senders' model as a whole. The receivers are by their ranks in the link.

    Raises `ValueError` unless the senders hold all of it, and it fits each receiver's model.
    """

    def __init__(self, senders: Mapping[Source, Entries], receivers: Mapping[int, Entries]) -> None:
        #: By name. Tied weights are sent once, under their `first_name`.
        self.entries: dict[str, Entry] = {}
        #: By that name, the first source that holds each block, and what it calls the tensor.
        self._owners: dict[str, dict[Block, tuple[Source, str]]] = defaultdict(dict)
        for source, entries in senders.items():
            self._add(source, entries)
        self._check_whole()
        ranks_by_problems = defaultdict(list)
        for rank, entries in receivers.items():
            if problems := tuple(self._mismatches(entries)):
                ranks_by_problems[problems].append(rank)
        for problems, ranks in ranks_by_problems.items():
            raise ValueError(
                f"the model of the link's {name_ranks(ranks)} does not match the sender's, so no "
                f"weight has changed:{_listed(problems)}"
            )

    def messages(self, bucket_bytes: int, alone_bytes: int) -> list[Message]:
        """None is larger than a bucket. A piece of `alone_bytes` or more has one to itself."""
        messages: list[Message] = []
        filling: dict[Source, Message] = {}
        for name, owners in self._owners.items():
            dtype = self.entries[name].dtype
            for whole, (source, held_as) in owners.items():
                for block in _split(whole, bucket_bytes // dtype.itemsize):
                    size = math.prod(block.shape) * dtype.itemsize
                    message = None if size >= alone_bytes else filling.get(source)
                    if message is None or _aligned(message.size) + size > bucket_bytes:
                        messages.append(message := Message(source))
                    if size < alone_bytes:
                        filling[source] = message
                    start = _aligned(message.size)
                    piece = Piece(name, dtype, block, held_as, whole, start, start + size)
                    message.pieces.append(piece)
        return messages

    def _add(self, source: Source, entries: Entries) -> None:
        for name, entry in entries.items():
            if name not in self.entries:
                self.entries[name] = self.entries.get(entry.first_name, entry)
            known = self.entries[name]
            if (entry.shape, entry.dtype) != (known.shape, known.dtype):
                raise ValueError(
                    f"the senders disagree on {name}: {source} would send "
                    f"{_describe(entry)}, and an earlier one {_describe(known)}"
                )
            owners = self._owners[known.first_name]
            for block in entry.blocks:
                owners.setdefault(block, (source, entry.first_name))

    def _check_whole(self) -> None:
        problems = []
        for name, owners in self._owners.items():
            held = sum(math.prod(block.shape) for block in owners)
            if held != (size := math.prod(self.entries[name].shape)):
                problems.append(f"{name}: they hold {held} of its {size} elements")
        if problems:
            raise ValueError(
                "the senders' shards do not make up the model. Remove `ranks` from the link's "
                "sending member. Or call kc.send_weights with gather_over=ctx.group on all ranks "
                f"of the role, and with None for the link on those outside it:{_listed(problems)}"
            )

    def _mismatches(self, received: Entries) -> Iterator[str]:
        for name, entry in received.items():
            if (sent := self.entries.get(name)) is None:
                yield f"{name}: only the receiver has it"
            elif sent.shape != entry.shape or not _converts(sent.dtype, entry.dtype):
                yield f"{name}: sent as {_describe(sent)}, but held as {_describe(entry)}"
            elif self.entries.get(entry.first_name, sent).first_name != sent.first_name:
                yield f"{name}: only the receiver ties it to {entry.first_name}"
        for name in self.entries:
            if name not in received:
                yield f"{name}: only the sender has it"


def _split(block: Block, most: int, dimension: int = 0) -> Iterator[Block]:
    """Parts of at most `most` elements, in the order of a contiguous tensor's memory."""
    if math.prod(block.shape) <= most:
        yield block
        return
    rows, length = max(most // math.prod(block.shape[dimension + 1 :]), 1), block.shape[dimension]
    for start in range(0, length, rows):
        offset, shape = list(block.offset), list(block.shape)
        offset[dimension] += start
        shape[dimension] = min(rows, length - start)
        yield from _split(Block(tuple(offset), tuple(shape)), most, dimension + 1)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _converts(sent: torch.dtype, held: torch.dtype) -> bool:
    return bool(sent == held or (sent.is_floating_point and held.is_floating_point))


def _describe(entry: Entry) -> str:
    return f"{str(entry.dtype).removeprefix('torch.')}{list(entry.shape)}"


def _listed(problems: Sequence[str]) -> str:
    """A long list keeps both of its ends, because names that only one side has come last."""
    lines, half = list(problems), _MAX_LISTED // 2
    if len(lines) > _MAX_LISTED + 1:
        lines[half:-half] = [f"... and {len(lines) - _MAX_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)
