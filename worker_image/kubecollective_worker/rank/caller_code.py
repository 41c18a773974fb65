"""Makes one caller's own modules importable on a rank, and nobody else's.

Putting a folder on `sys.path` is not enough: `sys.modules` would go on serving the `model.py` of
whoever called first. So each set of code has its own imported modules, which are swapped in for
its calls. Equal code is one set, whoever sends it, so its classes and globals outlive the client.
"""

from __future__ import annotations

import importlib
import io
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType

#: How many sets of code stay imported. The one used longest ago is dropped first.
KEPT_SETS = 8

_Modules = dict[str, ModuleType]


class CallerCode:
    def __init__(self) -> None:
        self._root: tempfile.TemporaryDirectory[str] | None = None
        #: By digest, the top-level name that each unpacked zip provides.
        self._names: dict[str, str] = {}
        self._sets: dict[frozenset[str], _Modules] = {}
        self._active: frozenset[str] = frozenset()
        #: The image's modules that the active set shadows.
        self._hidden: _Modules = {}
        self._wanted: tuple[frozenset[str], Mapping[str, bytes]] = (frozenset(), {})
        self._settled = True
        self._lock = threading.Lock()

    def activate(self, digests: frozenset[str], zips: Mapping[str, bytes]) -> None:
        """Make these zips, and no others, importable. `zips` has those not unpacked yet."""
        if self._settled and digests == self._active:
            return
        self._settled = False
        self._wanted = (digests, zips)
        # An interrupt can land anywhere in this thread, and must not leave a swap half done.
        swapped: Future[None] = Future()
        threading.Thread(target=self._swap_to_wanted, args=(swapped,), daemon=True).start()
        swapped.result()
        self._wanted = (digests, {})
        self._settled = True

    def _swap_to_wanted(self, swapped: Future[None]) -> None:
        try:
            with self._lock:
                digests, zips = self._wanted
                for digest in digests - self._names.keys():
                    self._unpack(digest, zips[digest])
                if digests != self._active:
                    self._leave()
                    self._enter(digests)
                    self._drop_old_sets()
        except Exception as error:
            swapped.set_exception(error)
        else:
            swapped.set_result(None)

    def _folder(self, digest: str) -> str:
        self._root = self._root or tempfile.TemporaryDirectory(prefix="kubecollective-code-")
        return str(Path(self._root.name, digest))

    def _unpack(self, digest: str, data: bytes) -> None:
        if not digest.isalnum():
            raise ValueError(f"{digest!r} is not a digest")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            archive.extractall(self._folder(digest))
            self._names[digest] = archive.namelist()[0].partition("/")[0].removesuffix(".py")

    def _take_modules(self) -> _Modules:
        """Remove the modules with the active set's names from `sys.modules`, and return them."""
        names = {self._names[digest] for digest in self._active}
        taken = [name for name in list(sys.modules) if name.partition(".")[0] in names]
        return {name: sys.modules.pop(name) for name in taken}

    def _leave(self) -> None:
        if self._active:
            self._sets[self._active] = self._take_modules()
        sys.modules.update(self._hidden)
        folders = set(map(self._folder, self._active))
        sys.path[:] = [entry for entry in sys.path if entry not in folders]

    def _enter(self, digests: frozenset[str]) -> None:
        self._active = digests
        self._hidden = self._take_modules()
        # A caller's code grows as it uses more of its modules. Those imported so far stay so.
        base = max((known for known in self._sets if known <= digests), key=len, default=None)
        sys.modules.update(self._sets[base] if base else {})
        self._sets.pop(digests, None)
        sys.path[:0] = map(self._folder, sorted(digests))
        importlib.invalidate_caches()

    def _drop_old_sets(self) -> None:
        while len(self._sets) > KEPT_SETS:
            del self._sets[next(iter(self._sets))]
        for digest in self._names.keys() - self._active.union(*self._sets):
            del self._names[digest]
            sys.path_importer_cache.pop(self._folder(digest), None)
            shutil.rmtree(self._folder(digest), ignore_errors=True)
