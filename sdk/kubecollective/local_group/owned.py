"""A local group in the process that started it, which also follows its logs and ends it."""

from __future__ import annotations

import atexit
import math
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

from kubecollective.api import CollectiveGroup, GroupSpec, Metadata
from kubecollective.api.validation import check_name
from kubecollective.client import readiness
from kubecollective.client.local_folder import Folder
from kubecollective.client.local_resource import LocalResource
from kubecollective.client.stored import ticks
from kubecollective.errors import Error, GroupUnavailable
from kubecollective.local_group import host
from kubecollective.local_group.logs import LogFollower, OnLine
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL

#: At its start, a group on a cluster waits for these to be mended. A host stays as it is.
_HOST_FAULTS = ("ContainerCannotStart", "ContainerCrashed", "NoBash", "NoCUDA", "NoTorch", "OldRay")
#: Unlike `-m`, this lets no file in the working folder hide a module of Python's own.
_RUN_OPERATOR = (
    "import sys; sys.path = list(filter(None, sys.path)); "
    "from kubecollective_operator.local.loop import main; main()"
)
#: Beyond `timeouts.teardownSeconds`, for killed processes to give their memory back.
_DYING_SECONDS = 60

#: By name, the groups that this process has started and not yet seen end.
_owned: dict[str, OwnedResource] = {}
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_owned.clear)


class OwnedResource(LocalResource):
    @staticmethod
    def running(name: str, spec: GroupSpec) -> OwnedResource | None:
        """The group of this name that this process runs already."""
        found = _owned.get(name)
        if found and (found._process.poll() is not None or found.folder.deletion.exists()):
            found.end()
            return None
        if found and found.spec != spec:
            raise Error(f"group {name} runs with another spec: delete it, or choose another name")
        return found

    @classmethod
    def start(cls, name: str, spec: GroupSpec, on_line: OnLine) -> OwnedResource:
        check_name(name)
        host.check_installed()
        gpus = host.gpus_for(spec, taken=[gpu for other in _owned.values() for gpu in other._gpus])
        metadata = Metadata(name=name, namespace="local", uid=str(uuid.uuid4()), generation=1)
        folder = Folder.create(CollectiveGroup(metadata=metadata, spec=spec))
        try:
            return cls(folder, spec, gpus, on_line)
        except BaseException:
            folder.remove()
            raise

    def __init__(self, folder: Folder, spec: GroupSpec, gpus: list[str], on_line: OnLine) -> None:
        self.spec, self._gpus = spec, gpus
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (it must outlive the folder)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _RUN_OPERATOR, str(folder.path), str(os.getpid()), *gpus],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            start_new_session=True,  # It must outlive a signal to this process's group.
        )
        folder.pid.write_text(str(self._process.pid))
        super().__init__(folder)
        self._logs = LogFollower(folder.logs, on_line)
        _owned[self.name] = self
        atexit.register(self.end)

    def document(self) -> Any:
        try:
            return super().document()
        except GroupUnavailable as error:
            if self._errors.closed or not self._process.wait():
                raise
            self._errors.seek(0)
            words = self._errors.read().decode(errors="replace")[-MAX_LOG_TAIL:]
            problem = f"{error}: its operator ended with {self._process.returncode}\n{words}"
            raise GroupUnavailable(problem.rstrip()) from None

    def wait(
        self,
        condition: str,
        timeout: float,
        on_look: Callable[[CollectiveGroup], None] = lambda group: None,
    ) -> CollectiveGroup:
        def look(group: CollectiveGroup) -> None:
            self._logs.catch_up()  # A job's last lines come before the news of its end.
            on_look(group)
            ready = group.status.condition("Ready")
            if ready and ready.reason in _HOST_FAULTS and group.status.phase != "Recovering":
                raise GroupUnavailable(f"group {self.name} cannot start: {ready.message}")

        return super().wait(condition, timeout, look)

    def wait_until_deleted(self, on_look: Callable[[CollectiveGroup], None]) -> None:
        """Raises if the group fails first, or its operator ends unasked."""
        for _ in ticks(math.inf):
            self._logs.catch_up()
            try:
                group = self.read()
            except GroupUnavailable:
                if self._process.wait():
                    raise
                return
            if group.metadata.deletion_timestamp:
                return
            on_look(group)
            if readiness.is_over(group):
                raise GroupUnavailable(readiness.hopeless(group))

    def delete(self, timeout: float | None) -> None:
        super().delete(timeout)
        if timeout is not None and _owned.get(self.name) is self:
            del _owned[self.name]
            atexit.unregister(self.end)
            self._process.wait()
            self._errors.close()
            self._logs.close()

    def end(self) -> None:
        """Delete the group and wait. Ctrl-C meanwhile cuts its ranks' time to stop short."""
        if _owned.get(self.name) is not self:  # It has ended, or this is a fork of its owner.
            return
        try:
            self.delete(self.spec.timeouts.teardown_seconds + _DYING_SECONDS)
        except KeyboardInterrupt:
            self._process.terminate()
            self.delete(_DYING_SECONDS)
            raise
