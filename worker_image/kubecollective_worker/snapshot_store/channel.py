"""A connection to a store: JSON messages, each of which raw bytes or a descriptor may follow."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import struct
import zlib
from pathlib import Path
from typing import Any

from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import StoreError
from kubecollective_worker.host import rundir

CONNECT_SECONDS = 5.0
#: The longest silence of another pod. It may be allocating or checking many gigabytes.
SILENCE_SECONDS = 120.0
#: A message's length and checksum.
_HEADER = struct.Struct("!II")
_MAX_MESSAGE_BYTES = 256 << 20
_NONCE_BYTES = _PROOF_BYTES = 32
#: Bytes are checked in pieces of this size as they arrive, while they are in the CPU's cache.
_PIECE_BYTES = 1 << 20


def local_path() -> Path:
    """The Unix socket of this pod's store. Only the pod's own user can reach it."""
    return rundir.path() / "store.sock"


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @property
    def is_local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    def authenticate(self, secret: str, is_server: bool) -> None:
        """Both ends prove that they know the secret, the client first. It is never sent."""
        self.socket.settimeout(CONNECT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own = os.urandom(_NONCE_BYTES)
        self.socket.sendall(own)
        other = self._read(_NONCE_BYTES)
        nonces = own + other if is_server else other + own
        client, server = (
            hmac.digest(secret.encode(), side + nonces, "sha256") for side in (b"client", b"server")
        )
        if not is_server:
            self.socket.sendall(client)
        if not hmac.compare_digest(self._read(_PROOF_BYTES), client if is_server else server):
            raise StoreError("the other end does not belong to this run of the role")
        if is_server:
            self.socket.sendall(server)
        self.socket.settimeout(SILENCE_SECONDS)

    def send(self, message: object) -> None:
        data = json.dumps(message).encode()
        self.socket.sendall(_HEADER.pack(len(data), zlib.crc32(data)) + data)

    def receive(self) -> Any:
        length, checksum = _HEADER.unpack(self._read(_HEADER.size))
        if length > _MAX_MESSAGE_BYTES or zlib.crc32(data := self._read(length)) != checksum:
            raise StoreError("a message was damaged on its way")
        return json.loads(data)

    def send_bytes(self, descriptor: int, start: int, length: int) -> None:
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            if length:
                self.socket.sendfile(file, start, length)

    def receive_bytes(self, into: memoryview, checksum: int) -> None:
        found = 0
        for start in range(0, len(into), _PIECE_BYTES):
            self._fill(piece := into[start : start + _PIECE_BYTES])
            found = zlib.crc32(piece, found)
        if found != checksum:
            raise StoreError("the data does not match its checksum")

    def send_descriptor(self, descriptor: int) -> None:
        socket.send_fds(self.socket, [b"\0"], [descriptor])

    def receive_descriptor(self) -> int:
        if descriptors := socket.recv_fds(self.socket, 1, 1)[1]:
            return descriptors[0]
        raise ConnectionError("the connection was closed")

    def abort(self) -> None:
        """Make the thread that uses it fail at once."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()  # A forked child, such as a data loader's, may have the socket too.
        self.socket.close()

    def _read(self, length: int) -> bytes:
        self._fill(data := memoryview(bytearray(length)))
        return bytes(data)

    def _fill(self, into: memoryview) -> None:
        while into:
            if not (count := self.socket.recv_into(into)):
                raise ConnectionError("the connection was closed")
            into = into[count:]


def connect(address: Address | None, secret: str) -> Channel:
    """Connect to another pod's store, or without an address, to this pod's."""
    with contextlib.ExitStack() as on_failure:
        if address:
            connection = socket.create_connection((address.host, address.port), CONNECT_SECONDS)
            channel = Channel(on_failure.enter_context(connection))
            channel.authenticate(secret, is_server=False)
        else:
            channel = Channel(on_failure.enter_context(socket.socket(socket.AF_UNIX)))
            channel.socket.connect(str(local_path()))
        on_failure.pop_all()
        return channel
