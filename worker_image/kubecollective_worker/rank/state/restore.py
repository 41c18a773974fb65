"""Finds the snapshots that the role's stores have, and the newest of them that is whole."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kubecollective_worker.contracts.ranks import Address, name_ranks
from kubecollective_worker.contracts.snapshots import Manifest, PartId, SnapshotId, StoreSettings
from kubecollective_worker.rank.state.reader import Located, Reader
from kubecollective_worker.rank.state.world import World
from kubecollective_worker.snapshot_store.client import FAILURES, Listing, StoreClient

#: After so many restores in a row that did not end, snapshots are given up. With the default
#: `maxRestarts`, that leaves one restart for the fallback.
MAX_FAILED_RESTORES = 2


@dataclass
class Snapshot:
    id: SnapshotId
    step: int
    world_size: int
    is_final: bool
    #: By rank, the stores that have its part.
    holders: dict[int, list[Address]] = field(default_factory=lambda: defaultdict(list))


class Stored:
    """What the stores have of one `State`. Every rank calls each method."""

    def __init__(self, key: str, world: World, own: Address, settings: StoreSettings) -> None:
        self._key, self._world, self._own, self._settings = key, world, own, settings
        seen = [StoreClient().list(key), *self._of_outsiders()]
        listings = {each.address: each for found in world.all_gather(seen) for each in found}
        self._outsiders = [each.address for each in seen[1:]]
        self.last_serial = max(each.last_serial for each in listings.values())
        self.failed_restores = max(each.failed_restores for each in listings.values())
        #: The most that any pod has of other `State`s.
        self.other_bytes = max(each.other_bytes for each in listings.values())
        snapshots: dict[SnapshotId, Snapshot] = {}
        for address, listing in listings.items():
            for part, step, size, is_final in listing.whole:
                snapshot = Snapshot(part.snapshot, step, size, is_final)
                snapshots.setdefault(part.snapshot, snapshot).holders[part.rank].append(address)
        #: Newest first. Some may lack parts.
        self.snapshots = [snapshots[each] for each in sorted(snapshots, reverse=True)]

    def open(self, snapshot: Snapshot) -> Reader | str:
        """Have one copy of each part checked. Returns a reader, or else what is wrong."""
        ranks = range(snapshot.world_size)
        if missing := [rank for rank in ranks if rank not in snapshot.holders]:
            return f"no pod has its part of {name_ranks(missing)}"
        own = {
            rank: self._check(snapshot, rank)
            for rank in ranks[self._world.rank :: self._world.size]
        }
        found = {r: each for checked in self._world.all_gather(own) for r, each in checked.items()}
        parts = [
            Located(self._part(snapshot, rank), manifest, self._stores(snapshot, rank))
            for rank in ranks
            if (manifest := found[rank])
        ]
        if bad := [rank for rank in ranks if not found[rank]]:
            return f"each copy of its part of {name_ranks(bad)} is damaged or out of reach"
        return Reader(parts, self._world.rank)

    def begin_restore(self) -> None:
        """Count it in each pod. The pod's first rank may be the one that dies, so all wait."""
        firsts = {store: rank for rank, store in enumerate(self._world.all_gather(self._own))}
        if firsts[self._own] == self._world.rank:
            StoreClient().count_restore(self._key)
        self._world.any(False)

    def keep_only(self, snapshot: SnapshotId) -> None:
        """The others are of steps that will be made again, or of other training."""
        self._world.any(False)  # No rank reads any more.
        StoreClient().prune(self._key, snapshot, self._settings.epoch)
        for address in self._outsiders:
            with contextlib.suppress(*FAILURES):
                self._client(address).prune(self._key, snapshot, self._settings.epoch)
        self._world.any(False)  # No rank writes yet.

    def _of_outsiders(self) -> Iterator[Listing]:
        def ask(address: Address) -> Listing | None:
            with contextlib.suppress(*FAILURES):
                return self._client(address).list(self._key)
            return None

        with ThreadPoolExecutor() as pool:
            yield from filter(None, pool.map(ask, self._settings.outsiders))

    def _check(self, snapshot: Snapshot, rank: int) -> Manifest | None:
        for store in self._stores(snapshot, rank):
            with contextlib.suppress(*FAILURES):
                return store.check(self._part(snapshot, rank))
        return None

    def _part(self, snapshot: Snapshot, rank: int) -> PartId:
        return PartId(self._key, snapshot.id, rank)

    def _stores(self, snapshot: Snapshot, rank: int) -> list[StoreClient]:
        """This pod's first. The ranks spread over the others."""
        others = [address for address in snapshot.holders[rank] if address != self._own]
        first = self._world.rank % max(len(others), 1)
        own = [StoreClient()] * (self._own in snapshot.holders[rank])
        return [*own, *map(self._client, [*others[first:], *others[:first]])]

    def _client(self, address: Address) -> StoreClient:
        return StoreClient(address, self._settings.secret)
