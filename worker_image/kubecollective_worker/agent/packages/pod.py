"""The agent's side of a change of packages: resolve, stage, and only then switch."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.packages import INSTALL_FAILED
from kubecollective_worker.host import package_folders, rundir
from kubecollective_worker.host.process import Process

#: Enough to build a large package from source.
INSTALL_SECONDS = 3600
#: The files through which `__main__` is told what to do, and answers.
REQUEST, ANSWER = "request.json", "answer.json"
#: The folder that it fills, and in that, a file that says that it hides a package of the image.
STAGED, HIDES_IMAGE = "site-packages", ".hides-image"
_POLL_SECONDS = 0.02


class PodPackages:
    def __init__(self) -> None:
        # The coordinator takes a new agent's pod to have no packages, and the agent needs none.
        package_folders.switch_to(None)
        sys.path[:] = [entry for entry in sys.path if entry != str(package_folders.link())]
        #: The installations that run, each by the folder that it fills if that is known.
        self._running: dict[object, asyncio.Task[tuple[str, ...]]] = {}

    async def resolve(self, requirements: Sequence[str], prefer: Sequence[str]) -> tuple[str, ...]:
        """Return the pins of all that the image lacks for the requirements. They are then staged.

        `prefer` has earlier pins, which are kept if that is possible.
        """
        return await self._start(object(), {"requirements": requirements, "prefer": prefer})

    async def stage(self, pins: Sequence[str]) -> None:
        """Install exactly these pins, where no process sees them yet."""
        folder = package_folders.of_pins(pins)
        if not pins or folder.exists():
            return
        await (self._running.get(folder) or self._start(folder, {"pins": pins}))

    async def give_up(self, but: Sequence[str]) -> None:
        """Stop every installation except that of these pins. A build can take all of the pod."""
        kept = package_folders.of_pins(but)
        tasks = [task for key, task in self._running.items() if key != kept]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def switch(self, pins: Sequence[str]) -> bool:
        """Put staged pins in force. Returns whether Ray and torch may now import other files."""
        old = package_folders.behind(package_folders.link())
        new = package_folders.of_pins(pins) if pins else None
        package_folders.switch_to(new)
        return old != new and any(each and (each / HIDES_IMAGE).exists() for each in (old, new))

    def _start(self, key: object, request: dict[str, Any]) -> asyncio.Task[tuple[str, ...]]:
        task = self._running[key] = asyncio.ensure_future(_install(request))
        task.add_done_callback(lambda _: self._running.pop(key))
        return task


async def _install(request: dict[str, Any]) -> tuple[str, ...]:
    package_folders.root().mkdir(exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="installing-", dir=package_folders.root()))
    try:
        (work / REQUEST).write_text(json.dumps({**request, "cwd": os.getcwd()}))
        answer = await _run(work)
        if "failure" in answer:
            raise FormationError(INSTALL_FAILED, answer["failure"])
        folder = package_folders.of_pins(answer["pins"])
        if answer["pins"] and not folder.exists():
            (work / STAGED).rename(folder)
        return tuple(answer["pins"])
    finally:
        await asyncio.to_thread(shutil.rmtree, work, ignore_errors=True)


async def _run(work: Path) -> dict[str, Any]:
    process = Process([sys.executable, "-m", __package__], rundir.container_environment(), work)
    deadline = time.monotonic() + INSTALL_SECONDS
    try:
        while (code := process.wait(0)) is None:
            if time.monotonic() > deadline:
                return {"failure": f"the installer did not finish within {INSTALL_SECONDS} s"}
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        await asyncio.to_thread(process.stop, 0)
    if code:
        return {"failure": f"the installation ended with {code}. Is the pod out of memory or disk?"}
    return dict(json.loads((work / ANSWER).read_text()))
