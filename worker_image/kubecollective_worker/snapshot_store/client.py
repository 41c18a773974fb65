"""The requests that a store answers. Each raises `StoreError` or `OSError` if it fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import (
    Manifest,
    PartId,
    SnapshotId,
    StoreError,
    StoreSettings,
)
from kubecollective_worker.snapshot_store import channel
from kubecollective_worker.snapshot_store.channel import Channel

FAILURES = (StoreError, OSError)


class Held(NamedTuple):
    """A part that a store has all of."""

    part: PartId
    step: int
    world_size: int
    is_final: bool


class Listing(NamedTuple):
    """What one store has of one `State`."""

    address: Address
    whole: list[Held]
    #: The greatest serial of any part, whole or not.
    last_serial: int
    #: How many restores in a row have begun and not ended.
    failed_restores: int
    #: The bytes of other `State`s' whole parts.
    other_bytes: int


@dataclass(frozen=True)
class StoreClient:
    """With no arguments, of this pod's store."""

    address: Address | None = None
    secret: str = ""

    def settings(self) -> tuple[Address, StoreSettings]:
        """Where other pods reach this pod's store, and its present orders."""
        address, settings = self._call("settings")
        return Address(**address), StoreSettings.from_json(settings)

    def list(self, key: str) -> Listing:
        """Begin a restore. After this, each part is checked again before it is read."""
        address, whole, *counts = self._call("list", key)
        held = [Held(PartId.from_json(part), *rest) for part, *rest in whole]
        return Listing(Address(**address), held, *counts)

    def offer_to_take_over(self) -> set[PartId]:
        """The whole parts that it has already. A store that is leaving too refuses."""
        return set(map(PartId.from_json, self._call("offer_to_take_over")))

    def check(self, part: PartId) -> Manifest:
        """Compare a part with its checksums. The store drops one that is damaged."""
        return Manifest(*self._call("check", part))

    def open(self, part: PartId, items: Sequence[int]) -> int:
        """In this pod: check some items of a part, and return a descriptor of its memory."""
        with self.request("open", part, items) as connection:
            answer(connection)
            return connection.receive_descriptor()

    def reserve(self, part: PartId, size: int, keep: SnapshotId) -> int:
        """In this pod: return a descriptor of memory for a new part, as in `Memory.reserve`."""
        with self.request("reserve", part, size, keep) as connection:
            answer(connection)
            return connection.receive_descriptor()

    def seal(self, part: PartId, manifest: Manifest, keep: SnapshotId, evenly: bool) -> str:
        """In this pod: the part is written. Returns when its copies are made and checked.

        The result says why one of them is not, if so. With `evenly`, they go to the even targets.
        """
        return str(self._call("seal", part, manifest, keep, evenly))

    def prune(self, key: str, keep: SnapshotId, epoch: int) -> None:
        """End any restore, and drop all snapshots of this `State` but one."""
        self._call("prune", key, keep, epoch)

    def count_restore(self, key: str) -> None:
        """Count a restore as failed, until `prune`."""
        self._call("count_restore", key)

    def connect(self) -> Channel:
        return channel.connect(self.address, self.secret)

    @contextlib.contextmanager
    def request(self, name: str, *arguments: object) -> Iterator[Channel]:
        with contextlib.closing(self.connect()) as connection:
            connection.send([name, *arguments])
            yield connection

    def _call(self, name: str, *arguments: object) -> Any:
        with self.request(name, *arguments) as connection:
            return answer(connection)


def answer(connection: Channel) -> Any:
    message = connection.receive()
    if "error" in message:
        raise StoreError(message["error"])
    return message["result"]
