"""The pod's side of `cp`, `upload` and `download`. `client/transfers.py` is the other.

A `path` is relative to the rank's folder, or with a `folder_id`, to a folder that `run` has sent.
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubecollective_worker.agent.services.base import Arguments, Connection, ServedRank
from kubecollective_worker.contracts.tunnels import Refused, encode_message
from kubecollective_worker.host import rundir
from kubecollective_worker.host.files import source, stream
from kubecollective_worker.host.files.source import Entry
from kubecollective_worker.host.files.target import Target, place


def layout(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """Say which ranks share a pod."""
    connection.confirm(world_size=rank.info.world_size, ranks_per_pod=rank.info.local_world_size)


def list_files(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """Send the entries at a path, which are none if it is missing."""
    root = _root(arguments, rank)
    connection.confirm(path=str(root), identity=source.identity(root))
    _send(connection, stream.encode_list(source.walk(root) if _exists(root) else ()))


def hash_files(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """Receive a list of entries, and send their digests."""
    root, entries = _root(arguments, rank), _receive_entries(connection)
    digests = (source.digest(root / entry.name) for entry in entries)
    with _reporting(connection):
        for message in stream.encode_list(digests):  # Only sending notices that the client is gone.
            connection.sendall(message)


def read_files(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """Receive a list of entries, and send those files."""
    _send(connection, stream.encode_files(_root(arguments, rank), _receive_entries(connection)))


def write_files(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """Receive files, and send null once all are in place."""
    base = _base(arguments, rank)
    path = place(base, arguments["path"], arguments["name"], arguments["is_folder"])
    is_source = source.identity(path) == arguments["identity"]
    connection.confirm(path=str(path), is_source=is_source)
    if is_source:
        return
    with _reporting(connection), connection.makefile("rb") as incoming:
        try:
            target = Target(path)
            for entry in stream.read_list(incoming.read):
                stream.write_entry(target, entry["name"], entry, incoming.read)
        except Refused as refusal:
            if getattr(refusal.__cause__, "errno", 0) in (errno.EROFS, errno.EACCES):
                raise Refused(f"{refusal}. {_remedy(rank)}") from None
            raise
        connection.sendall(encode_message(None))


def _remedy(rank: ServedRank) -> str:
    """What to do about a path that cannot be written."""
    if os.access(rank.folder, os.W_OK):
        return f"Copy to a writable path, such as one in the working folder {rank.folder}"
    return (
        f"Copy to a writable path, such as one in {tempfile.gettempdir()}. For relative paths to "
        "work, mount a volume in the role's template, as the `workingDir` of the container `worker`"
    )


def _base(arguments: Arguments, rank: ServedRank) -> Path:
    folder_id = arguments["folder_id"]
    return rundir.sent_folder(folder_id) if folder_id else rank.folder


def _root(arguments: Arguments, rank: ServedRank) -> Path:
    return _base(arguments, rank) / os.path.expanduser(str(arguments["path"]))


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this leaves a lack of permission for the reader to report."""
    try:
        path.stat()
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR)
    return True


def _receive_entries(connection: Connection) -> list[Entry]:
    connection.confirm()
    with connection.makefile("rb") as incoming:
        return [Entry(*fields) for fields in stream.read_list(incoming.read)]


def _send(connection: Connection, pieces: Iterable[bytes]) -> None:
    def or_error() -> Iterator[bytes]:
        try:
            yield from pieces
        except Refused as refusal:
            yield encode_message({"error": str(refusal)})

    for batch in stream.batched(or_error()):
        connection.sendall(batch)


@contextlib.contextmanager
def _reporting(connection: Connection) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        connection.sendall(encode_message({"error": str(refusal)}))
