"""Files as a stream of a tunnel's messages.

A list is sent one item to a message, and ends with null. In a list of entries, a file's is followed
by its chunks, each of which is its length as a message and then its bytes, and by the length 0.
`{"error": why}` may come in place of any message.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from kubecollective_worker.contracts import tunnels
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES, Refused, encode_message
from kubecollective_worker.host.files import source
from kubecollective_worker.host.files.source import FILE, FOLDER, Entry, failing_to
from kubecollective_worker.host.files.target import Target

Receive = Callable[[int], bytes]
#: Is told the length of each chunk.
OnBytes = Callable[[int], None]


class PeerRefused(Exception):
    """The other end has sent an error."""


def encode_list(items: Iterable[Any]) -> Iterator[bytes]:
    yield from map(encode_message, items)
    yield encode_message(None)


def encode_files(
    root: Path, entries: Iterable[Entry], on_bytes: OnBytes = lambda _: None
) -> Iterator[bytes]:
    """Leaves out the files that have been removed since they were listed."""
    for entry in entries:
        if entry.kind != FILE:
            yield encode_message(entry._asdict())
        elif file := source.open_file(path := root / entry.name):
            with file:
                yield from _encode_file(entry, path, file, on_bytes)
    yield encode_message(None)


def _encode_file(entry: Entry, path: Path, file: BinaryIO, on_bytes: OnBytes) -> Iterator[bytes]:
    """Of a file that grows, such as a log, this sends as much as it had when it was opened."""
    with failing_to("read", path):
        status = os.fstat(file.fileno())
        yield encode_message(entry._asdict() | {"mode": status.st_mode, "time": status.st_mtime_ns})
        left = status.st_size
        while left:
            if not (chunk := file.read(min(left, CHUNK_BYTES))):
                raise Refused(f"{path} became shorter while it was being read: copy it again")
            left -= len(chunk)
            yield encode_message(len(chunk))
            yield chunk
            on_bytes(len(chunk))
    yield encode_message(0)


def batched(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces, so that a small file does not cost several packets."""
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join(batch)


def read(receive: Receive) -> Any:
    message = tunnels.read_message(receive)
    if isinstance(message, dict) and "error" in message:
        raise PeerRefused(message["error"])
    return message


def read_list(receive: Receive) -> Iterator[Any]:
    return iter(lambda: read(receive), None)


def write_entry(
    target: Target, name: str, entry: Any, receive: Receive, on_bytes: OnBytes = lambda _: None
) -> None:
    """Write an entry that was just read, as `name`. This reads the rest of a file."""
    if entry["kind"] == FILE:
        target.file(name, entry["mode"], entry["time"], _chunks(receive, on_bytes))
    elif entry["kind"] == FOLDER:
        target.folder(name)
    else:
        target.link(name, entry["link"])


def skip_file(receive: Receive, on_bytes: OnBytes) -> None:
    """Read the rest of a file whose entry was just read, and write nothing."""
    for _ in _chunks(receive, on_bytes):
        pass


def _chunks(receive: Receive, on_bytes: OnBytes) -> Iterator[bytes]:
    while left := read(receive):
        while left:
            if not (chunk := receive(min(left, CHUNK_BYTES))):
                raise ConnectionError("the connection was closed")
            left -= len(chunk)
            yield chunk
            on_bytes(len(chunk))
