"""The executor for a user's actor, which has modules and perhaps an event loop of its own."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import importlib.util
import inspect
import io
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray  # noqa: F401  (Ray brings psutil, and puts it on the path)

from kubecollective_worker.contracts.calls import Reply, Request
from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank.collectives import CallCollectives
from kubecollective_worker.rank.executor import Executor

_WAKE_SECONDS = 0.05


class ActorExecutor(Executor):
    def __init__(
        self, collectives: CallCollectives, instance: Any, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super().__init__(collectives, instance=instance)
        self._loop = loop
        #: The latest set of the caller's code, if the actor has the same code itself.
        self._same_code: frozenset[str] | None = None

    def execute(self, request: Request) -> Reply:
        # A second copy of the actor's own modules would have other classes and other globals.
        if request.code and request.digests != self._same_code:
            self._same_code = (
                request.digests if all(map(_is_already_imported, request.code.values())) else None
            )
        if request.digests == self._same_code:
            request = dataclasses.replace(request, digests=frozenset(), code={})
        return super().execute(request)

    def restore_modules(self) -> None:
        """Put the actor's own modules back, for its own methods to find between calls."""
        self._code.activate(frozenset(), {})

    def _method(self, name: str) -> Any:
        method = super()._method(name)
        return functools.partial(_on_loop, self._loop, method) if self._loop else method


def _is_already_imported(zipped: bytes) -> bool:
    """Whether this process imports these very files, unchanged since it started."""
    started = psutil.Process().create_time() + 1  # The kernel rounds the time of boot down.
    with zipfile.ZipFile(io.BytesIO(zipped)) as archive:
        names = archive.namelist()
        try:
            spec = importlib.util.find_spec(names[0].partition("/")[0].removesuffix(".py"))
            if spec is None:
                return False
            root = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).parent
            return all(
                (root / name).stat().st_mtime < started
                and (root / name).read_bytes() == archive.read(name)
                for name in names
            )
        except (OSError, ValueError):
            return False


def _on_loop(
    loop: asyncio.AbstractEventLoop, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run an async actor's method where Ray would, and return only when it has ended."""
    outcome: Future[Any] = Future()
    ended = threading.Event()
    tasks: list[asyncio.Task[None]] = []

    async def call() -> None:
        try:
            value = method(*args, **kwargs)
            outcome.set_result(await value if inspect.isawaitable(value) else value)
        except BaseException as error:
            outcome.set_exception(error)

    def start() -> None:
        tasks.append(loop.create_task(call()))
        tasks[0].add_done_callback(lambda _: ended.set())

    def cancel() -> None:
        if not (tasks and tasks[0].cancel()):
            ended.set()

    try:
        loop.call_soon_threadsafe(start)
        while not ended.wait(_WAKE_SECONDS):  # An interrupt lands only between waits.
            pass
    except Interrupted:
        loop.call_soon_threadsafe(cancel)
        ended.wait()
        raise
    return outcome.result()
