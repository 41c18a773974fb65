"""Repeats a script's imports of libraries, in their order, and waits until the script shall run.

An import cannot be undone. So after one that was not safe, the process notes that module as its
limit, and replaces itself with one that stops before it. Once it is released, it never just exits:
if its imports are stale, it replaces itself with a cold start.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import sys
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from kubecollective_worker.contracts.progress import SAVED_STEP_VARIABLE
from kubecollective_worker.host import cgroup
from kubecollective_worker.rank.preload import guards, record, staleness
from kubecollective_worker.rank.preload.folder import RECORD, VARIABLE, WAIT, Folder
from kubecollective_worker.rank.preload.record import Import, Recorder
from kubecollective_worker.rank.preload.variable_reads import VariableReads

#: With less free memory for each rank in the container, a waiting process gives its own back.
LEAST_FREE_BYTES = 256 << 20
#: These are not known before the start. Any other is taken to stay as it is, which is checked.
_OF_EACH_START = frozenset(
    {"MASTER_PORT", "KUBECOLLECTIVE_EPOCH", SAVED_STEP_VARIABLE}
    | {"TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID"}
)
#: In a spare, neither are these.
_OF_A_PLACE = frozenset(
    {"RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"}
    | {"MASTER_ADDR", "TORCHELASTIC_ERROR_FILE"}
)
_LOOK_SECONDS = 0.5
_MODULES_PER_MEMORY_CHECK = 16
#: How long the running script may take to catch up with an import of this process.
_CATCH_UP_SECONDS = 10.0
#: A file's times come from a clock that lags by up to one tick.
_TICK_SECONDS = 0.02


class Waiting:
    def __init__(self, folder: Folder, given: Mapping[str, str]) -> None:
        """`given` is the environment with which this process was started."""
        self._folder, self._given = folder, given
        self._began, self._variables = time.time() - _TICK_SECONDS, dict(record.variables())
        self._release = os.open(folder.release, os.O_RDONLY | os.O_NONBLOCK)
        self._in_spare = folder.in_spare.exists()
        self._limit, self._why_limit, self._limit_lasts = "", "", True
        with contextlib.suppress(FileNotFoundError):
            self._limit, self._why_limit, self._limit_lasts = json.loads(folder.limit.read_text())
        #: The record, as far as it is read, and how much of it has been repeated.
        self._imports: list[Import] = []
        self._recorded: dict[str, Import] = {}
        #: The user's own files as the script has run them. None if one has changed since.
        self._sources: dict[str, bytes | None] = {}
        self._bytes_read = self._done = 0
        #: The module that is being preloaded, and every one that was looked for on the way.
        self._current = ""
        self._asked: list[str] = []
        #: A library may try to import an optional module, which then is not tried again.
        self._tried = set(sys.modules)
        self._found: dict[str, str] = {}
        self._cuda = guards.CudaGuard(lambda: self._stop("it starts CUDA"))
        self._output, self._reads = guards.HeldOutput(), VariableReads(self._on_read)

    def run(self) -> Recorder:
        """Return when the script shall run, with what goes on with the record."""
        try:
            sys.meta_path.insert(0, self)
            with _collecting_garbage_afterwards():
                while not self._is_released(0) and self._preload_next():
                    self._check_memory()
            if not self._is_released(0):
                gc.collect()  # Or the script would begin with a full collection.
            while not self._is_released(0 if self._preload_next() else _LOOK_SECONDS):
                self._check_memory()
            sys.meta_path.remove(self)
            self._reads.close()
            self._cuda.remove()
            return self._start()
        except Exception as error:
            self._give_up(error)

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> None:
        """As an import hook: go on only with what the script has found in the same place."""
        self._cuda.look()
        if record.is_importing():
            self._tried.add(name)
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while name not in self._recorded:
            if self._read_record():
                continue
            if self._is_released(_LOOK_SECONDS) or time.monotonic() > deadline:
                self._stop(f"it looks for {name}, which in the script it did not", lasting=False)
        self._asked.append(name)
        if len(self._asked) % _MODULES_PER_MEMORY_CHECK == 1:
            self._check_memory()
        if path is None:
            self._found[name] = record.locate(name)
        known = self._recorded[name]
        if known.checksum is not None or self._found.get(name, known.file) != known.file:
            self._stop(f"it uses the script's own {name}")

    def _on_read(self, variable: str) -> None:
        """It acts at once, or an import could join the running job's rendezvous."""
        if variable in _OF_EACH_START:
            self._stop(f"it reads {variable}, which each start sets anew")
        if self._in_spare and variable in _OF_A_PLACE:
            self._stop(f"it reads {variable}, which a spare does not know", lasting=False)

    def _check_memory(self) -> None:
        ranks = int(self._given["LOCAL_WORLD_SIZE"])
        if self._asked and cgroup.free_memory() < ranks * LEAST_FREE_BYTES:
            self._current = ""
            self._stop("the pod has too little free memory", lasting=False)

    def _is_released(self, seconds: float) -> bool:
        waiting = select.poll()
        waiting.register(self._release, select.POLLIN)
        return any(events & select.POLLIN for _, events in waiting.poll(seconds * 1000))

    def _read_record(self) -> bool:
        """Read what the script has added, and return whether it has."""
        with self._folder.imports.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        self._imports += (new := record.parse(lines))
        self._recorded |= {each.name: each for each in new}
        for each in new:
            if each.checksum is not None:
                source = record.source(each.file)
                self._sources[each.file] = source if zlib.crc32(source) == each.checksum else None
        return bool(new)

    def _preload_next(self) -> bool:
        """Import the next library that the script has, and return whether there was one."""
        self._read_record()
        for each in self._imports[self._done :]:
            if self._why_limit and self._limit in ("", each.name):
                return False
            self._done += 1
            if each.imported and each.name not in self._tried and self._is_library(each):
                self._preload(each)
                return True
        return False

    def _is_library(self, each: Import) -> bool:
        parent, _, _ = each.name.rpartition(".")
        # A package is imported before its modules, so one that is missing is no library.
        return each.checksum is None and (parent in sys.modules if parent else bool(each.file))

    def _preload(self, each: Import) -> None:
        self._current, first = each.name, len(self._asked)
        ours = record.changed_variables(self._variables)
        set_by_script = {name for name, _ in each.variables.items() ^ ours.items()}
        try:
            importlib.import_module(each.name)
        except BaseException as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == each.name):
                self._stop(f"importing it raised {error!r}")
        if guards.has_started_cuda():
            self._stop("it starts CUDA")
        read, listed_all = self._reads.take()
        if not (listed_all or guards.has_native_code(self._asked[first:])):
            set_by_script &= read
        if set_by_script:
            self._stop(f"the script first sets {', '.join(sorted(set_by_script))}. Set that in env")

    def _stop(self, why: str, lasting: bool = True) -> NoReturn:
        """Begin again, to stop before the current module. A `lasting` limit is for all starts."""
        try:
            self._folder.limit.write_text(json.dumps([self._current, why, lasting]))
            self._become({VARIABLE: WAIT})
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> NoReturn:
        try:
            if self._is_released(0):
                self._start_cold(f"preloading has failed: {error!r}")
        finally:
            os._exit(os.EX_SOFTWARE)  # An import that has called this must not catch an error.

    def _start_cold(self, why: str) -> NoReturn:
        self._become({**self._changes(), VARIABLE: RECORD}, f"starting cold: {why}")

    def _become(self, changes: Mapping[str, str | None], notice: str = "") -> NoReturn:
        self._reads.close()
        self._output.release(show=False)
        _say(notice)
        environment = {k: v for k, v in {**self._given, **changes}.items() if v is not None}
        os.execvpe(sys.orig_argv[0], sys.orig_argv, environment)

    def _changes(self) -> dict[str, str | None]:
        return dict(json.loads(self._folder.changes.read_text()))

    def _start(self) -> Recorder:
        self._read_record()
        changes, files = self._changes(), guards.module_files(set(self._asked))
        edits = {
            file: (before, after)
            for file, before in self._sources.items()
            if (after := record.source(file)) != before
        }
        if stale := (
            staleness.of_variables(changes, self._reads.names)
            or staleness.of_own_code(edits)
            or staleness.of_libraries(files, self._began)
            or staleness.of_path(self._found)
        ):
            self._start_cold(stale)
        if not self._limit_lasts:
            self._folder.limit.unlink()
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
                self._variables.pop(os.fsencode(name), None)
            else:
                os.environ[name] = value
                self._variables[os.fsencode(name)] = os.fsencode(value)
        recorder = Recorder(self._folder, self._variables, self._imports)
        for each in self._recorded.values():
            if each.file in edits:
                recorder.note(each.name, each.imported, each.file, is_own=True)
        self._output.release(show=True)
        if os.environ["KUBECOLLECTIVE_LOCAL_RANK"] == "0":
            _say(self._summary(len(files)))
        os.close(self._release)
        return recorder

    def _summary(self, modules: int) -> str:
        if not self._why_limit:
            return f"{modules} modules were preloaded"
        if not self._limit:
            return f"starting cold: {self._why_limit}"
        return (
            f"{modules} modules were preloaded, but none from {self._limit} on: {self._why_limit}"
        )


@contextlib.contextmanager
def _collecting_garbage_afterwards() -> Iterator[None]:
    """That spares a fifth of torch's import, on cores that the running script may need."""
    threshold = gc.get_threshold()[0]
    gc.set_threshold(0)
    yield
    gc.set_threshold(gc.get_threshold()[0] or threshold)  # A library may have set its own.


def _say(notice: str) -> None:
    if notice:
        os.write(2, os.fsencode(f"kubecollective: {notice}\n"))
