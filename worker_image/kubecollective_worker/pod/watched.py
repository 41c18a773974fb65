"""One rank's process, as its pod's agent sees it from outside."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from typing import Any

from kubecollective_worker import shepherd
from kubecollective_worker.pod import kernel, rundir
from kubecollective_worker.pod.logs import Log
from kubecollective_worker.pod.news import Exit, Whereabouts
from kubecollective_worker.process import Process
from kubecollective_worker.rank import stack

#: How long a process may be stopped by a signal before it counts as failed.
FROZEN_SECONDS = 5.0
_PROBE_SECONDS = 0.5
_KILLED = 137


class Watched:
    """A rank actor, or with `job`, the process tree of a rank's command."""

    def __init__(self, rank: int, pid: int, log: Log, job: Process | None = None) -> None:
        self.rank, self.pid, self.log, self.job = rank, pid, log, job
        self.exit: Exit | None = None
        self._frozen_since: float | None = None
        self._call = (0, 0)
        self._tree = [] if job else [pid]
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """What befell the pod in an earlier epoch explains nothing in this one."""
        self._oom_kills = kernel.oom_kills()
        self._stall: tuple[object, float] | None = None

    def check(self) -> None:
        """Set `exit` if the process has ended, or has been frozen for too long."""
        if self.exit:
            return
        states = [kernel.state(pid) for pid in self._tree]
        code = self.job.wait(0) if self.job else None
        if code is not None or (not self.job and states == ["dead"]):
            starved = code in (None, _KILLED) and kernel.oom_kills() > self._oom_kills
            self.exit = self._exit(code=code, out_of_memory=starved)
        elif "stopped" not in states:
            self._frozen_since = None
        elif self._frozen_since is None:
            self._frozen_since = time.monotonic()
        elif time.monotonic() - self._frozen_since > FROZEN_SECONDS:
            self.exit = self._exit(frozen=True)

    async def stalled_seconds(self) -> float:
        """How long the rank has been waiting in the same collective."""
        if self.exit:
            return 0.0
        pending = await self.ask("pending")
        if not pending:
            self._stall = None
            return 0.0
        if self._stall is None or self._stall[0] != pending:
            self._stall = (pending, time.monotonic())
        return time.monotonic() - self._stall[1]

    async def call_origin(self, call: int) -> int | None:
        """Where in the log the output of a call begins, once the rank has started that call."""
        if self._call[0] != call:
            self._call = await self.ask("call") or self._call
        return self._call[1] if self._call[0] == call else None

    async def whereabouts(self) -> Whereabouts:
        answer = await self.ask("whereabouts") or {"frames": await self._dumped_frames()}
        frames = [stack.Frame(*frame) for frame in answer["frames"]]
        return Whereabouts(
            rank=self.rank,
            stack=stack.render(frames) or self._why_no_stack(),
            line=stack.own_line(frames) or self._why_no_stack(),
            waiting_in={name: tuple(ranks) for name, ranks in answer.get("waiting_in", {}).items()},
            log_tail=self.log.tail(),
        )

    async def ask(self, question: str, *arguments: object, seconds: float = _PROBE_SECONDS) -> Any:
        """Ask the process's probe. None if it has none, or its threads cannot run just now."""
        pid = self._probed_pid()
        if pid is None:
            return None

        async def exchange() -> Any:
            path = rundir.process_file(pid, "sock")
            reader, writer = await asyncio.open_unix_connection(path, limit=1 << 22)
            with contextlib.closing(writer):
                writer.write(json.dumps([question, *arguments]).encode() + b"\n")
                return json.loads(await reader.readline())

        try:
            return await asyncio.wait_for(exchange(), seconds)
        except (OSError, ValueError, asyncio.TimeoutError):
            return None

    def _exit(self, **how: Any) -> Exit:
        return Exit(self.rank, self.pid, time.time(), log_tail=self.log.tail(), **how)

    def _probed_pid(self) -> int | None:
        """The process that uses torch. In a job, that may be below a script that started it."""
        if self.job:
            self._tree = shepherd.descendants(self.pid)
        return next((pid for pid in self._tree if rundir.process_file(pid, "sock").exists()), None)

    async def _dumped_frames(self) -> list[stack.Frame]:
        """Have the stack written from a signal handler, which works while the GIL is held."""
        pid = self._probed_pid()
        if pid is None or kernel.state(pid) != "alive":
            return []
        dump = rundir.process_file(pid, "stack")
        with contextlib.suppress(OSError):
            os.truncate(dump, 0)
            os.kill(pid, stack.DUMP_SIGNAL)
            await asyncio.sleep(_PROBE_SECONDS)
            return stack.parse_dump(dump.read_text(errors="replace"))
        return []

    def _why_no_stack(self) -> str:
        if self.exit and not self.exit.frozen:
            return "(the process has ended)"
        if self._frozen_since is not None:
            return "(the process is stopped by a signal)"
        return "(no stack: the process has not imported torch)"
