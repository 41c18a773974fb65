"""Decides which pod's file goes where, when several pods are downloaded into one folder."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kubecollective.errors import Error
from kubecollective_worker.host.files.source import FILE, FOLDER, Entry

#: Each pod's entries, by its first rank. Of files that differ, the first pod's keeps its name.
Listings = Mapping[int, Sequence[Entry]]


@dataclass(frozen=True)
class Copy:
    rank: int
    entry: Entry
    #: Its name here.
    name: str
    #: Whether that has the rank in it, because an earlier pod has other content under its own.
    renamed: bool = False


def to_compare(listings: Listings) -> dict[int, list[Entry]]:
    """By rank, the files that have the name and the size of another pod's."""
    counts = collections.Counter(entry for entries in listings.values() for entry in entries)
    found = {
        rank: [
            entry for entry in entries if entry.kind == FILE and entry.size and counts[entry] > 1
        ]
        for rank, entries in listings.items()
    }
    return {rank: entries for rank, entries in found.items() if entries}


def plan(listings: Listings, digests: Mapping[tuple[int, str], str], file_name: str) -> list[Copy]:
    """Take equal entries once. `digests` has those of `to_compare`, by rank and name.

    If what is downloaded is one file, it is called `file_name` here.
    """
    first: dict[str, Copy] = {}
    copies: dict[tuple[Entry, str], Copy] = {}
    for rank, entries in listings.items():
        for entry in entries:
            copy = Copy(rank, entry, entry.name or (file_name if entry.kind == FILE else ""))
            earlier = first.setdefault(entry.name, copy)
            if earlier.entry.kind != entry.kind:
                raise Error(
                    f"{entry.name or file_name} is a {earlier.entry.kind} on rank {earlier.rank} "
                    f"and a {entry.kind} on rank {rank}: download from one rank at a time"
                )
            if earlier is not copy and entry.kind != FOLDER:
                copy = Copy(rank, entry, _with_rank(copy.name, rank), renamed=True)
            copies.setdefault((entry, digests.get((rank, entry.name), "")), copy)
    for copy in copies.values():
        if copy.renamed and first.setdefault(copy.name, copy) is not copy:
            raise Error(
                f"{copy.entry.name} differs on rank {copy.rank}, and the name {copy.name} is "
                "taken too: download from one rank at a time"
            )
    return list(copies.values())


def _with_rank(name: str, rank: int) -> str:
    path = PurePosixPath(name)
    return str(path.with_name(f"{path.stem}.rank-{rank}{path.suffix}"))
