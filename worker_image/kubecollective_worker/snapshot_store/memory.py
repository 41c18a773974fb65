"""The parts that one pod holds, in anonymous shared memory that never exceeds a bound."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from kubecollective_worker.contracts.limits import describe_size
from kubecollective_worker.contracts.snapshots import Manifest, PartId, SnapshotId, StoreError

#: Freeing holds the GIL, so it is done in pieces of this size.
_FREED_AT_ONCE = 64 << 20
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _anonymous_file() -> int:
    """Return its descriptor. conda's Python has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"kubecollective-snapshot", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Buffer:
    """All its pages are allocated at once. The kernel frees them if the agent dies."""

    def __init__(self, size: int) -> None:
        self.size, self.descriptor = size, _anonymous_file()
        try:
            os.posix_fallocate(self.descriptor, 0, size)
            self._mapping = mmap.mmap(self.descriptor, size)
        except OSError:
            os.close(self.descriptor)
            raise

    def view(self, start: int, length: int) -> memoryview:
        return memoryview(self._mapping)[start : start + length]

    def free(self) -> None:
        """Give the pages back, even if a rank or its child still maps them."""
        for start in range(0, self.size, _FREED_AT_ONCE):
            self._mapping.madvise(mmap.MADV_REMOVE, start, min(_FREED_AT_ONCE, self.size - start))
        os.close(self.descriptor)


@dataclass(eq=False)
class Part:
    id: PartId
    buffer: Buffer
    #: None until all of its bytes are there.
    manifest: Manifest | None = None
    #: The items whose checksums have been found right since the latest restore began.
    checked: set[int] = field(default_factory=set)
    #: For each request that uses the buffer now, what ends that request.
    users: list[Callable[[], None]] = field(default_factory=list)

    def seal(self, manifest: Manifest) -> None:
        checksums = [zlib.crc32(self.buffer.view(*extent)) for extent in manifest.extents]
        self.manifest = manifest._replace(checksums=checksums)

    def check(self, items: Iterable[int] | None = None) -> Manifest:
        """Compare some items, or all, with their checksums. If one differs, it is not whole."""
        if manifest := self.manifest:
            due = set(range(len(manifest.extents)) if items is None else items) - self.checked
            found = ((item, zlib.crc32(self.buffer.view(*manifest.extents[item]))) for item in due)
            if all(checksum == manifest.checksums[item] for item, checksum in found):
                self.checked |= due
                return manifest
            self.manifest = None
        raise StoreError(f"its part of rank {self.id.rank} is damaged")


class Memory:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self.limit = 0
        #: Least recently written first.
        self._parts: dict[PartId, Part] = {}
        #: Parts that are no longer needed. Their buffers are reused, since new pages are slow.
        self._retired: list[Part] = []
        self._changed = threading.Condition()

    @property
    def used(self) -> int:
        with self._changed:
            return sum(part.buffer.size for part in (*self._parts.values(), *self._retired))

    def parts(self, key: str | None = None) -> list[Part]:
        with self._changed:
            return [part for part in self._parts.values() if key in (None, part.id.key)]

    def reserve(self, new: PartId, size: int, keep: SnapshotId | None) -> None:
        """Make an empty part. `keep` is the snapshot that is known to be whole.

        All older ones of the same `State` go. With no `keep`, nothing does.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._retire_for(new, keep))
            fitting = (p for p in self._retired if (p.id.rank, p.buffer.size) == (new.rank, size))
            if old := next(fitting, None):
                self._retired.remove(old)
            else:
                self._make_room(size, new, only_retired=keep is None)
            self._parts[new] = Part(new, old.buffer if old else Buffer(size))

    @contextlib.contextmanager
    def using(self, wanted: PartId, abort: Callable[[], None]) -> Iterator[Part]:
        """Keep a part's buffer from being reused. `abort` is called if it is needed back."""
        with self._changed:
            if not (part := self._parts.get(wanted)):
                raise StoreError(f"it has no such part of rank {wanted.rank}")
            part.users.append(abort)
        try:
            yield part
        finally:
            with self._changed:
                part.users.remove(abort)
                self._changed.notify_all()

    def drop(self, unwanted: Callable[[PartId], bool]) -> None:
        """It does not wait for requests that use them."""
        with self._changed:
            for part in [part for part in self._parts.values() if unwanted(part.id)]:
                self._retired.append(self._parts.pop(part.id))

    def clear(self) -> None:
        """Drop all parts, and free the buffers that no request uses."""
        with self._changed:
            self.drop(lambda _: True)
            for part in [part for part in self._retired if not part.users]:
                self._retired.remove(part)
                part.buffer.free()

    def _retire_for(self, new: PartId, keep: SnapshotId | None) -> bool:
        """Returns whether no request uses a retired part any more."""
        if keep is not None:
            if any(part.id.snapshot > new.snapshot for part in self.parts(new.key)):
                raise StoreError("a later snapshot has begun")
            self.drop(lambda old: old.key == new.key and old.snapshot not in (keep, new.snapshot))
        self.drop(lambda old: old == new)
        aborts = [abort for part in self._retired for abort in part.users]
        for abort in aborts:
            abort()
        return not aborts

    def _make_room(self, size: int, new: PartId, only_retired: bool) -> None:
        """After retired parts go other `State`s' parts, then those that ranks have restored."""
        idle = [] if only_retired else [part for part in self._parts.values() if not part.users]
        others = [part for part in idle if part.id.key != new.key]
        restored = [p for p in idle if p not in others and p.id.snapshot.epoch < new.snapshot.epoch]
        spare = [*self._retired, *others, *restored]
        if (least := self.used + size - sum(part.buffer.size for part in spare)) > self.limit:
            raise StoreError(
                f"its pod would hold {describe_size(least)}, and recovery.snapshots.memory is "
                f"{describe_size(self.limit)}"
            )
        for part in spare:
            if self.used + size <= self.limit:
                break
            if part in self._retired:
                self._retired.remove(part)
            else:
                del self._parts[part.id]
            part.buffer.free()
