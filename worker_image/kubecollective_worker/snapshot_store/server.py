"""A pod's store. `client.StoreClient` says what each request does.

Each connection carries one request, on a thread of its own. Copying and checking release the GIL,
so they do not hold up the agent's heartbeats.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import (
    Manifest,
    PartId,
    SnapshotId,
    StoreError,
    StoreSettings,
)
from kubecollective_worker.host import network
from kubecollective_worker.snapshot_store.channel import Channel, local_path
from kubecollective_worker.snapshot_store.client import FAILURES, Sealed, StoreClient, answer
from kubecollective_worker.snapshot_store.memory import Memory, Part

#: So many connections may be unauthenticated at a time. Further ones wait in the kernel.
_MAX_HANDSHAKES = 64


class Store:
    def __init__(self, host: str) -> None:
        self.memory = Memory()
        self.settings: StoreSettings | None = None
        self._failed_restores: Counter[str] = Counter()
        #: The connections on which a copy is being sent or received.
        self._copying: set[Channel] = set()
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        #: Held from the check of a request's epoch until it has changed the parts.
        self._lock = threading.Lock()
        self._for_pods: dict[str, Callable[..., None]] = {
            "list": self._list,
            "check": self._check,
            "read": self._read,
            "put": self._put,
            "prune": self._prune,
        }
        self._for_ranks: dict[str, Callable[..., None]] = self._for_pods | {
            "settings": self._settings,
            "open": self._open,
            "reserve": self._reserve,
            "seal": self._seal,
            "count_restore": self._count_restore,
        }
        local, remote = socket.socket(socket.AF_UNIX), network.bound_socket(host)
        local_path().unlink(missing_ok=True)
        local.bind(str(local_path()))
        self.address = Address(host, remote.getsockname()[1])
        for listener in (local, remote):
            listener.listen(socket.SOMAXCONN)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def configure(self, settings: StoreSettings) -> None:
        before, self.settings, self.memory.limit = self.settings, settings, settings.memory
        if before and before.epoch != settings.epoch:
            for connection in list(self._copying):
                connection.abort()
        if before and before.secret != settings.secret:
            self.memory.clear()
            self._failed_restores.clear()

    def hand_over(self) -> None:
        """Copy all whole parts to the targets, newest first, as far as they have room."""
        for part in sorted(self.memory.parts(), key=lambda p: p.id.snapshot, reverse=True):
            self._copy(part.id, keep=None)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection = Channel(listener.accept()[0])
            except OSError:  # The client has gone, or this process has no descriptor left.
                time.sleep(0.1)
                continue
            if not connection.is_local:
                self._handshakes.acquire()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Channel) -> None:
        with contextlib.closing(connection), contextlib.suppress(*FAILURES):
            if not connection.is_local:
                try:
                    connection.authenticate(self._current().secret, is_server=True)
                finally:
                    self._handshakes.release()
            name, *arguments = connection.receive()
            try:
                handlers = self._for_ranks if connection.is_local else self._for_pods
                if name not in handlers:
                    raise StoreError(f"it takes no request {name!r} from there")
                handlers[name](connection, *arguments)
            except FAILURES as error:
                connection.send({"error": str(error)})

    def _settings(self, connection: Channel) -> None:
        _reply(connection, [asdict(self.address), asdict(self._current())])

    def _list(self, connection: Channel, key: str) -> None:
        parts = self.memory.parts(key)
        for part in parts:
            part.checked = False
        whole = [(p.id, p.manifest.step, p.manifest.world_size) for p in parts if p.manifest]
        last = max((part.id.snapshot.serial for part in parts), default=0)
        _reply(connection, [asdict(self.address), whole, last, self._failed_restores[key]])

    def _check(self, connection: Channel, part: list[Any]) -> None:
        with self._checked(connection, part) as (_, manifest):
            _reply(connection, manifest)

    def _open(self, connection: Channel, part: list[Any]) -> None:
        with self._checked(connection, part) as (found, _):
            _reply(connection)
            connection.send_descriptor(found.buffer.descriptor)

    def _read(self, connection: Channel, part: list[Any], items: list[int]) -> None:
        with self._checked(connection, part) as (found, manifest):
            _reply(connection)
            for item in items:
                connection.send_bytes(found.buffer.descriptor, *manifest.extents[item])

    def _reserve(self, connection: Channel, part: list[Any], size: int, keep: list[int]) -> None:
        with self._new_part(connection, PartId.from_json(part), size, keep) as new:
            _reply(connection)
            connection.send_descriptor(new.buffer.descriptor)

    def _seal(self, connection: Channel, part: list[Any], fields: list[Any], keep: Any) -> None:
        with self.memory.using(PartId.from_json(part), connection.abort) as found:
            manifest = Manifest(*fields)
            found.manifest = manifest._replace(checksums=found.checksums(manifest))
        _reply(connection, self._copy(found.id, keep))

    def _put(
        self, connection: Channel, part: list[Any], size: int, fields: list[Any], keep: Any
    ) -> None:
        """It answers whether it wants the bytes, and again when it has checked them."""
        wanted, manifest = PartId.from_json(part), Manifest(*fields)
        if any(each.id == wanted and each.manifest for each in self.memory.parts(wanted.key)):
            _reply(connection, False)
            return
        with self._while_copying(connection), self._new_part(connection, wanted, size, keep) as new:
            _reply(connection, True)
            for extent, checksum in zip(manifest.extents, manifest.checksums, strict=True):
                connection.receive_bytes(new.buffer.view(*extent), checksum)
            new.manifest = manifest
        _reply(connection)

    def _prune(self, connection: Channel, key: str, keep: list[int], epoch: int) -> None:
        with self._lock:
            self._refuse_if_over(epoch)
            self.memory.drop(lambda part: part.key == key and part.snapshot != tuple(keep))
        del self._failed_restores[key]
        _reply(connection)

    def _count_restore(self, connection: Channel, key: str) -> None:
        self._failed_restores[key] += 1
        _reply(connection)

    def _copy(self, part: PartId, keep: list[int] | None) -> Sealed:
        settings, errors = self._current(), []
        for target in settings.targets:
            try:
                self._send(part, StoreClient(target, settings.secret), keep)
            except FAILURES as error:
                errors.append(f"the store at {target} has not taken its copy: {error}")
        return Sealed(len(settings.targets) - len(errors), errors)

    def _send(self, part: PartId, target: StoreClient, keep: list[int] | None) -> None:
        with (
            contextlib.closing(target.connect()) as connection,
            self._while_copying(connection),
            self.memory.using(part, connection.abort) as found,
        ):
            if not (manifest := found.manifest):
                raise StoreError("it is not whole")
            connection.send(["put", part, found.buffer.size, manifest, keep])
            if answer(connection):
                for extent in manifest.extents:
                    connection.send_bytes(found.buffer.descriptor, *extent)
                answer(connection)

    @contextlib.contextmanager
    def _new_part(
        self, connection: Channel, part: PartId, size: int, keep: list[int] | None
    ) -> Iterator[Part]:
        with self._lock:
            if keep is not None:
                self._refuse_if_over(part.snapshot.epoch)
            self.memory.reserve(part, size, None if keep is None else SnapshotId(*keep))
        with self.memory.using(part, connection.abort) as new:
            yield new

    @contextlib.contextmanager
    def _checked(self, connection: Channel, part: list[Any]) -> Iterator[tuple[Part, Manifest]]:
        with self.memory.using(PartId.from_json(part), connection.abort) as found:
            manifest = found.manifest
            if manifest and not found.checked and found.checksums(manifest) != manifest.checksums:
                manifest = found.manifest = None
            if not manifest:
                raise StoreError(f"its part of rank {found.id.rank} is damaged")
            found.checked = True
            yield found, manifest

    @contextlib.contextmanager
    def _while_copying(self, connection: Channel) -> Iterator[None]:
        self._copying.add(connection)
        try:
            yield
        finally:
            self._copying.remove(connection)

    def _refuse_if_over(self, epoch: int) -> None:
        """A pod that was cut off must not displace what later epochs need."""
        if epoch < self._current().epoch:
            raise StoreError(f"epoch {epoch} is over")

    def _current(self) -> StoreSettings:
        if not self.settings:
            raise StoreError("it has had no orders from its coordinator")
        return self.settings


def _reply(connection: Channel, result: object = None) -> None:
    connection.send({"result": result})
