"""Takes one rank's parts of snapshots. Only the copy out of its tensors holds the training up."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.checkpoint import DefaultSavePlanner

from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.snapshots import Manifest, PartId, SnapshotId
from kubecollective_worker.rank.state import plan
from kubecollective_worker.rank.state.capture import Capture, Stateful
from kubecollective_worker.rank.state.reader import Item
from kubecollective_worker.rank.state.sharing import Sharing
from kubecollective_worker.rank.state.staging import Mapped, Staging
from kubecollective_worker.rank.state.world import World
from kubecollective_worker.snapshot_store.client import FAILURES, StoreClient

T = TypeVar("T")

_CHANGED = "a tensor changed while it was copied from the GPU, so the next step will wait for it"
#: How long a loop that is left early waits for a copy from the GPU, or for its memory.
_STAGING_SECONDS = 10.0


class Outcome(NamedTuple):
    """How one rank's part has fared."""

    #: Why it does not count.
    error: str = ""
    #: For how long it held the training up, and how long it took in all.
    blocking_seconds: float = 0.0
    seconds: float = 0.0


class Writer:
    def __init__(
        self, objects: Mapping[str, Stateful], world: World, first: PartId, whole: SnapshotId
    ) -> None:
        #: The latest snapshot that all ranks know to be whole. The stores keep it.
        self.whole = whole
        self._objects, self._world, self._part = objects, world, first
        self._store, self._sharing = StoreClient(), Sharing(world)
        self._plan: plan.Plan | None = None
        #: The targets that the plan was made for.
        self._targets: object = None
        self._gpu: int | None = None
        #: The two buffers that it writes in turn, by inode. Mapping and pinning them is slow.
        self._buffers: dict[int, Mapped] = {}
        self._changing: set[str] = set()
        self._reserved: Future[Mapped] | None = None
        self._taking: Future[Outcome] | None = None
        self._staged = threading.Event()
        self._staged.set()

    @property
    def is_busy(self) -> bool:
        return any(task and not task.done() for task in (self._reserved, self._taking))

    def prepare(self) -> plan.Plan:
        """Every rank calls it. Check that the state fits, and get memory in the background."""
        self._capture()
        assert self._plan
        return self._plan

    def take(self, step: int, is_final: bool = False) -> None:
        """Every rank calls it, and then `outcome` and `conclude`."""
        if self._gpu is not None:
            cuda.synchronize(self._gpu)  # What was queued is no cost of the snapshot.
        began = time.monotonic()
        planner, outlines = self._capture()
        assert self._plan and self._reserved
        try:
            buffer = self._reserved.result()
        except FAILURES as error:
            self._taking = Future()
            self._taking.set_result(Outcome(f"its pod's store has no memory for it: {error}"))
            return
        sources = [(Item.planned(each), planner.resolve_data(each)) for each in self._plan.items]
        sources += [(Item.whole(name, data), data) for name, data in outlines.items()]
        manifest, pairs, start = Manifest(step, self._world.size, [], [], [], is_final), {}, 0
        for item, source in sources:
            destination = buffer.tensor(start, source.shape, source.dtype)
            pairs[f"{item.name} {item.offsets}"] = (destination, source.detach())
            manifest.extents.append((start, source.nbytes))
            manifest.items.append(item)
            start += plan.aligned(source.nbytes)
        staging = Staging(pairs, self._changing)
        blocking = time.monotonic() - began
        self._staged.clear()

        def finish() -> Outcome:
            return Outcome(self._seal(staging, manifest), blocking, time.monotonic() - began)

        self._taking = _in_background(finish, "snapshot")

    def outcome(self, block: bool = False) -> Outcome | None:
        """None unless a part has been taken, and the store is done with it."""
        return self._taking.result() if self._taking and (block or self._taking.done()) else None

    def conclude(self, is_whole: bool, is_last: bool = False) -> None:
        """Say what all ranks have agreed. The snapshot before a whole one is no longer kept."""
        taken = self._part.snapshot
        self.whole = taken if is_whole else self.whole
        self._part = self._part._replace(snapshot=taken._replace(serial=taken.serial + 1))
        self._taking = self._reserved = None
        if not is_last:
            self._reserve()

    def close(self) -> None:
        """The script may exit now, and no thread may be in torch when it does."""
        self._staged.wait(_STAGING_SECONDS)
        wait(filter(None, [self._reserved]), _STAGING_SECONDS)

    def _capture(self) -> tuple[DefaultSavePlanner, dict[str, torch.Tensor]]:
        capture = Capture(self._objects)
        outlines = capture.outlines()
        outgrown = not self._plan or plan.outline_bytes(outlines) > self._plan.outline_room
        address, settings = self._store.settings()
        moved, self._targets = settings.targets != self._targets, settings.targets
        changed = self._sharing.update(capture, outlines, outgrown or moved)
        planner = plan.planner_of(self._sharing.tensors(capture))
        if changed:
            self._plan = plan.make(planner, outlines, self._world, address, settings)
            self._gpu = cuda.current() if any(map(cuda.holds, capture.tensors.values())) else None
        if changed or not self._reserved:
            self._reserve()
        return planner, self._sharing.outlines(outlines)

    def _reserve(self) -> None:
        assert self._plan
        earlier, arguments = self._reserved, (self._part, self._plan.size, self.whole)

        def reserve() -> Mapped:
            wait(filter(None, [earlier]))
            with open(self._store.reserve(*arguments), "rb") as file:
                return self._mapped(file.fileno())

        self._reserved = _in_background(reserve, "memory")

    def _mapped(self, descriptor: int) -> Mapped:
        inode = os.fstat(descriptor).st_ino
        buffer = self._buffers.pop(inode, None)
        self._buffers = {
            each: other
            for each, other in list(self._buffers.items())[-1:]
            if len(other.bytes) == os.fstat(descriptor).st_size
        }
        if not buffer:
            buffer = Mapped(descriptor, writable=True)
            if self._gpu is not None and not buffer.pin(self._gpu):
                self._world.say("CUDA cannot pin the memory of snapshots, so they are slower")
        self._buffers[inode] = buffer
        return buffer

    def _seal(self, staging: Staging, manifest: Manifest) -> str:
        try:
            if not staging.finish():
                return _CHANGED
        finally:
            self._staged.set()
        assert self._plan
        try:
            return self._store.seal(self._part, manifest, self.whole, self._plan.evenly)
        except FAILURES as error:
            return f"its pod's store has not taken it: {error}"


def _in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Unlike a pool's thread, this one does not keep a script that has failed from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"kubecollective-{name}", daemon=True).start()
    return future
