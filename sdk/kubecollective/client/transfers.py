"""Uploads and downloads files. The runtime's `agent/services/files.py` is the other side."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubecollective.client import download_plan
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.download_plan import Copy, Listings
from kubecollective.client.pod_tunnels import PodTunnels
from kubecollective.client.tunnels import Tunnel
from kubecollective.errors import Error
from kubecollective_worker.contracts.text import plain
from kubecollective_worker.contracts.tunnels import Refused
from kubecollective_worker.host.files import source as sources
from kubecollective_worker.host.files import stream
from kubecollective_worker.host.files.source import FILE, FOLDER, LINK, SPECIAL, Entry
from kubecollective_worker.host.files.target import Target, own_name, place, stays_inside

PathLike = str | os.PathLike[str]

_NAMES_IN_A_WARNING = 5


class PathNotFound(Error):
    """No pod that was asked has the path that was to be downloaded."""


@dataclass(frozen=True)
class Transfer:
    """What an upload or a download has copied."""

    #: Where the copy is: in the first pod after an upload, and here after a download.
    path: str
    #: The number of files and their bytes. An upload has sent so many to each pod.
    files: int
    size: int
    #: The number of pods that files went to, or came from.
    pods: int


def folder_id(folder: PathLike) -> str:
    """The name of the pods' copy of a folder that `run` sends. It differs between machines."""
    where = os.fsencode(f"{socket.gethostname()}:{Path(folder).resolve()}")
    return hashlib.sha256(where).hexdigest()[:16]


def upload(
    coordinator: CoordinatorClient,
    role: str,
    source: PathLike,
    to: PathLike = ".",
    rank: int | None = None,
    folder: PathLike | None = None,
) -> Transfer:
    """Copy a file or a folder to the pod of one rank, or to each pod of the role.

    With `folder`, a relative `to` is in the pods' copy of that local folder, where `run` works.
    """
    root = Path(os.path.expanduser(_text(source)))
    with _local_errors():
        found = list(sources.walk(root))
    _warn_of_left_out(found)
    entries = list(filter(_is_copied, found))
    sizes = [entry.size for entry in entries if entry.kind == FILE]
    arguments = _arguments(to, folder) | {
        "name": own_name(_text(source)),
        "is_folder": entries[0].kind == FOLDER,
        "identity": sources.identity(root),
    }
    pods = PodTunnels(coordinator, role)
    ranks = pods.one_rank_each(rank)

    def send(rank: int) -> str:
        with pods.open(rank, "write_files", arguments) as tunnel:
            if not tunnel.reply["is_source"]:
                _send_until_answered(tunnel, stream.encode_files(root, entries, pods.count))
            return str(tunnel.reply["path"])

    paths = pods.each_with_bar(ranks, send, _text(source), sum(sizes) * len(ranks))
    return Transfer(paths[ranks[0]], len(sizes), sum(sizes), len(ranks))


def download(
    coordinator: CoordinatorClient,
    role: str,
    source: PathLike,
    to: PathLike = ".",
    rank: int | None = None,
    folder: PathLike | None = None,
    keep_newer: bool = False,
) -> Transfer:
    """Copy a file or a folder from the pod of one rank, or merge those of all the role's pods.

    With `folder`, a relative `source` is in the pods' copy of that local folder, where `run` works.
    With `keep_newer`, a file stays as it is if it has changed here later than in its pod.
    Raises `PathNotFound` if no pod has it.
    """
    pods, arguments, to = PodTunnels(coordinator, role), _arguments(source, folder), _text(to)
    listings, ranks_by_identity = _list(pods, pods.one_rank_each(rank), arguments)
    is_folder = next(iter(listings.values()))[0].kind == FOLDER
    path = place(Path(), to, own_name(_text(source)), is_folder)
    # A client in a pod may download onto that pod's own files. They keep their names, and stay.
    own = ranks_by_identity.get(sources.identity(path))
    listings = dict(sorted(listings.items(), key=lambda listing: listing[0] != own))
    planned = download_plan.plan(listings, _digests(pods, listings, arguments), path.name)
    copies = [copy for copy in planned if copy.rank != own or copy.entry.kind == FOLDER]
    wanted: dict[int, dict[str, Copy]] = {}
    kept: list[str] = []
    with _local_errors():
        target = Target(path if is_folder else path.parent)
        target.folder("")
        for copy in copies:
            if copy.entry.kind == FILE:
                wanted.setdefault(copy.rank, {})[copy.entry.name] = copy
            elif copy.entry.kind == FOLDER:
                target.folder(copy.name)
            else:
                target.link(copy.name, copy.entry.link)

    def fetch(rank: int) -> int:
        """Takes from `wanted` what has arrived, and returns how many that were."""
        missing, count = wanted[rank], len(wanted[rank])
        with pods.open(rank, "read_files", arguments) as tunnel:
            _send(tunnel, stream.encode_list(copy.entry for copy in missing.values()))
            for entry in stream.read_list(tunnel.receive):
                name = missing.pop(entry["name"]).name
                if keep_newer and target.has_changed_since(name, entry["time"]):
                    stream.skip_file(tunnel.receive, pods.count)
                    kept.append(name)
                else:
                    stream.write_entry(target, name, entry, tunnel.receive, pods.count)
        return count - len(missing)

    size = sum(copy.entry.size for copy in copies)
    counts = pods.each_with_bar(wanted, fetch, _text(source), size)
    renamed = [copy.name for copy in copies if copy.renamed]
    _warn("the pods have different files of one name, so these are named for their rank", renamed)
    removed = [copy.name for missing in wanted.values() for copy in missing.values()]
    _warn("these were removed before their turn came", removed)
    _warn("these are newer here than in the pods, and stay. `cp` replaces them", sorted(kept))
    return Transfer(str(path), sum(counts.values()) - len(kept), pods.counted, len(counts))


def _list(
    pods: PodTunnels, ranks: Sequence[int], arguments: Mapping[str, Any]
) -> tuple[Listings, Mapping[str, int]]:
    """The listings of the pods that have the path, and their ranks by the path's identity."""

    def ask(rank: int) -> tuple[Mapping[str, Any], list[Entry]]:
        with pods.open(rank, "list_files", arguments) as tunnel:
            return tunnel.reply, [Entry(*fields) for fields in stream.read_list(tunnel.receive)]

    answers = pods.each(ranks, ask)
    first_with: dict[str, int] = {}
    for rank, (reply, entries) in answers.items():
        if entries:
            first_with.setdefault(reply["identity"], rank)
    if not first_with:
        who = "no pod has" if len(ranks) > 1 else f"rank {ranks[0]} has no"
        raise PathNotFound(f"{who} {answers[ranks[0]][0]['path']}")
    listings = {rank: answers[rank][1] for rank in first_with.values()}
    _warn_of_left_out(entry for entries in listings.values() for entry in entries)
    return {r: list(filter(_is_copied, each)) for r, each in listings.items()}, first_with


def _digests(
    pods: PodTunnels, listings: Listings, arguments: Mapping[str, Any]
) -> dict[tuple[int, str], str]:
    wanted = download_plan.to_compare(listings)

    def ask(rank: int) -> list[str]:
        with pods.open(rank, "hash_files", arguments) as tunnel:
            _send(tunnel, stream.encode_list(wanted[rank]))
            return list(stream.read_list(tunnel.receive))

    return {
        (rank, entry.name): digest
        for rank, digests in pods.each(wanted, ask).items()
        for entry, digest in zip(wanted[rank], digests, strict=True)
    }


def _send(tunnel: Tunnel, pieces: Iterable[bytes]) -> None:
    for batch in stream.batched(pieces):
        tunnel.send(batch)


def _send_until_answered(tunnel: Tunnel, pieces: Iterable[bytes]) -> None:
    """The pod answers at the end, or as soon as it fails, as when its disk is full."""
    with ThreadPoolExecutor(1) as pool, tunnel:
        answer = pool.submit(stream.read, tunnel.receive)
        with contextlib.suppress(OSError):  # The answer has the reason.
            _send(tunnel, itertools.takewhile(lambda _: not answer.done(), pieces))
        answer.result()


def _is_copied(entry: Entry) -> bool:
    return entry.kind != SPECIAL and (entry.kind != LINK or stays_inside(entry.name, entry.link))


def _warn_of_left_out(entries: Iterable[Entry]) -> None:
    left_out = sorted({entry for entry in entries if not _is_copied(entry)})
    links, others = ([e.name for e in left_out if e.kind == kind] for kind in (LINK, SPECIAL))
    _warn("links that point outside the folder are left out", links)
    _warn("sockets, pipes and devices are left out", others)


def _warn(what: str, names: Sequence[str]) -> None:
    if names:
        more = len(names) - _NAMES_IN_A_WARNING
        listed = ", ".join(names[:_NAMES_IN_A_WARNING]) + (f" and {more} more" if more > 0 else "")
        print(f"warning: {what}: {plain(listed)}", file=sys.stderr)


def _arguments(path: PathLike, folder: PathLike | None) -> dict[str, Any]:
    if folder is not None and not os.path.isdir(folder := os.path.expanduser(folder)):
        raise Error(f"there is no folder {folder} here: name the one in which you start `run`")
    return {"path": _text(path), "folder_id": "" if folder is None else folder_id(folder)}


def _text(path: PathLike) -> str:
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path. For the working folder, write '.'")
    return text


@contextlib.contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Error(str(error)) from None
