"""A pod's store. `client.StoreClient` says what each request does.

Each connection carries one request, on a thread of its own. Copying and checking release the GIL,
so they do not hold up the agent's heartbeats.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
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
from kubecollective_worker.snapshot_store.client import FAILURES, StoreClient, answer
from kubecollective_worker.snapshot_store.memory import Memory, Part

#: So many connections may be unauthenticated at a time. Further ones wait in the kernel.
_MAX_HANDSHAKES = 64


class Store:
    def __init__(self, host: str) -> None:
        self.memory = Memory()
        self.settings: StoreSettings | None = None
        self._failed_restores: Counter[str] = Counter()
        #: The connections on which a copy is being received, or sent to an address.
        self._copying: dict[Channel, Address | None] = {}
        #: Two pods that leave may hand over the same part at once. The second waits for the first.
        self._receiving: defaultdict[PartId, threading.Lock] = defaultdict(threading.Lock)
        self._handing_over = threading.Lock()
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        #: Held from the check of a request's epoch until it has changed the parts.
        self._lock = threading.Lock()
        self._for_pods: dict[str, Callable[..., None]] = {
            "list": self._list,
            "check": self._check,
            "read": self._read,
            "put": self._put,
            "offer_to_take_over": self._offer_to_take_over,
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
        wanted = {None, *settings.targets, *settings.even_targets, *settings.successors}
        if before and before.epoch != settings.epoch:
            wanted.clear()
            self._receiving.clear()
        for connection, address in list(self._copying.items()):
            if address not in wanted:
                connection.abort()
        if before and before.secret != settings.secret:
            self.memory.clear()
            self._failed_restores.clear()

    def hand_over(self) -> list[str]:
        """Copy the parts that no successor has, newest first. Returns why any found no room."""
        with self._handing_over, ThreadPoolExecutor() as pool:
            parts = sorted(self._whole(), key=lambda part: part.snapshot, reverse=True)
            successors = self._current().successors if parts else ()
            offers = dict(zip(successors, pool.map(self._ask_for_offer, successors), strict=True))
            takers = [address for address, offer in offers.items() if offer is not None]
            kept = set[PartId]().union(*filter(None, offers.values()))
            lacking = [part for part in parts if takers and part not in kept]
            return list(filter(None, (self._copy_to_any(part, takers) for part in lacking)))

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
            part.checked.clear()
        whole = [(p.id, m.step, m.world_size, m.is_final) for p in parts if (m := p.manifest)]
        others = sum(p.buffer.size for p in self.memory.parts() if p.manifest and p.id.key != key)
        last = max((part.id.snapshot.serial for part in parts), default=0)
        _reply(connection, [asdict(self.address), whole, last, self._failed_restores[key], others])

    def _offer_to_take_over(self, connection: Channel) -> None:
        if self._current().successors:
            raise StoreError("it is leaving too")
        _reply(connection, self._whole())

    def _check(self, connection: Channel, part: list[Any]) -> None:
        with self._using(connection, part) as found:
            _reply(connection, found.check())

    def _open(self, connection: Channel, part: list[Any], items: list[int]) -> None:
        with self._using(connection, part) as found:
            found.check(items)
            _reply(connection)
            connection.send_descriptor(found.buffer.descriptor)

    def _read(self, connection: Channel, part: list[Any], items: list[int]) -> None:
        """The reader checks what arrives."""
        with self._using(connection, part) as found:
            extents = found.check(()).extents
            _reply(connection)
            for item in items:
                connection.send_bytes(found.buffer.descriptor, *extents[item])

    def _reserve(self, connection: Channel, part: list[Any], size: int, keep: list[int]) -> None:
        with self._new_part(connection, PartId.from_json(part), size, keep) as new:
            _reply(connection)
            connection.send_descriptor(new.buffer.descriptor)

    def _seal(
        self, connection: Channel, part: list[Any], fields: list[Any], keep: Any, evenly: bool
    ) -> None:
        with self._using(connection, part) as found:
            found.seal(Manifest(*fields))
        settings = self._current()
        targets = settings.even_targets if evenly else settings.targets
        errors = [self._copy(found.id, target, keep) for target in targets]
        _reply(connection, next(filter(None, errors), ""))

    def _put(
        self, connection: Channel, part: list[Any], size: int, fields: list[Any], keep: Any
    ) -> None:
        """It answers whether it wants the bytes, and again when it has checked them."""
        wanted = PartId.from_json(part)
        with self._receiving[wanted] if keep is None else contextlib.nullcontext():
            self._receive(connection, wanted, size, Manifest(*fields), keep)

    def _receive(
        self, connection: Channel, wanted: PartId, size: int, manifest: Manifest, keep: Any
    ) -> None:
        if wanted in self._whole():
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

    def _ask_for_offer(self, address: Address) -> set[PartId] | None:
        with contextlib.suppress(*FAILURES):
            return StoreClient(address, self._current().secret).offer_to_take_over()
        return None

    def _copy_to_any(self, part: PartId, stores: list[Address]) -> str:
        """Each rank's part is offered to another store first."""
        first, error = part.rank % len(stores), ""
        for address in (*stores[first:], *stores[:first]):
            if not (error := self._copy(part, address, keep=None)):
                break
        return error

    def _copy(self, part: PartId, target: Address, keep: list[int] | None) -> str:
        """Returns why it has failed, if so."""
        try:
            self._send(part, StoreClient(target, self._current().secret), keep)
        except FAILURES as error:
            return f"the store at {target} has not taken its copy: {error}"
        return ""

    def _send(self, part: PartId, target: StoreClient, keep: list[int] | None) -> None:
        with (
            contextlib.closing(target.connect()) as connection,
            self._while_copying(connection, target.address),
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

    def _using(self, connection: Channel, part: list[Any]) -> AbstractContextManager[Part]:
        return self.memory.using(PartId.from_json(part), connection.abort)

    @contextlib.contextmanager
    def _while_copying(self, connection: Channel, to: Address | None = None) -> Iterator[None]:
        self._copying[connection] = to
        try:
            yield
        finally:
            del self._copying[connection]

    def _whole(self) -> list[PartId]:
        return [part.id for part in self.memory.parts() if part.manifest]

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
