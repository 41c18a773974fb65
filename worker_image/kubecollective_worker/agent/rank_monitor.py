"""Watches one rank's process from outside: its exit, its output, its stalls and its stack."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from kubecollective_worker.agent.lifted_waits import LiftedWaits
from kubecollective_worker.contracts.heartbeat import Fault, Join, RankExit, RankStack
from kubecollective_worker.contracts.progress import RankProgress
from kubecollective_worker.contracts.ranks import compact
from kubecollective_worker.host import cgroup, procfs, rundir, step_notes, subreaper, world_notes
from kubecollective_worker.host.logs import Log
from kubecollective_worker.host.process import Process
from kubecollective_worker.rank import exit_fault, stack

#: How long a process may be stopped by a signal before it counts as failed.
FROZEN_SECONDS = 5.0
#: How long the kernel may take, from killing a container's first process to killing its last.
OWN_DEATH_SECONDS = 2.0
_PROBE_SECONDS = 0.5
_KILLED = 137


class RankMonitor:
    """Watches a rank actor, or with `job`, the process tree of a rank's command."""

    def __init__(self, rank: int, pid: int, log: Log, job: Process | None = None) -> None:
        self.rank, self.pid, self.log, self.job = rank, pid, log, job
        self.exit: RankExit | None = None
        self.stopped_by_agent = False
        self._frozen_since: float | None = None
        self._call = (0, 0)
        #: The pid whose probe answered last, and how many process groups it had begun.
        self._groups_begun = (0, 0)
        #: What NCCL logs in an actor, where it is asked to tell how it connects.
        self.trace = None if job else Log(rundir.process_file(pid, "trace"), f"[rank {rank}] ")
        self._tree = [] if job else [pid]
        #: The process that `_working_pid` found last.
        self._worker = pid
        #: The descendants that it chose from.
        self._below: list[int] = []
        self._operations_begun: int | None = 0
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """Forget the OOM kills and stalls of earlier epochs, which explain nothing in this one."""
        self._oom_kills = cgroup.oom_kills()
        self._stall: tuple[object, float] | None = None
        self._lifted_waits = LiftedWaits()
        #: How long the rank had been creating one process group, at the last `stalled_seconds`.
        self.joining_seconds = 0.0
        #: Its step and its count of operations, and since when they are so.
        self._activity: tuple[object, float] = (None, time.monotonic())

    @property
    def waiting_seconds(self) -> float:
        """For how long it has been in the collective that `stalled_seconds` last saw it in."""
        return time.monotonic() - self._stall[1] if self._stall else 0.0

    def progress(self) -> RankProgress:
        steps = step_notes.read(self.rank)
        # A script may make its first steps before `_working_pid` has next looked for it.
        memory = procfs.resident_bytes(steps.pid) if steps else 0
        return RankProgress(self.rank, memory or procfs.resident_bytes(self._worker), steps)

    def idle_seconds(self) -> float:
        """For how long the rank has ended no step and begun no collective."""
        if self._operations_begun is None:
            return 0.0
        steps = step_notes.read(self.rank)
        if (seen := (steps and steps.time, self._operations_begun)) != self._activity[0]:
            self._activity = (seen, time.monotonic())
        return time.monotonic() - self._activity[1]

    def terminate(self, grace: float) -> None:
        """Send SIGTERM to a job's rank, and have it killed after `grace` seconds."""
        assert self.job
        self.job.terminate(grace)

    def check(self) -> None:
        """Set `exit` if the process has ended, or has been frozen for too long."""
        if self.exit:
            return
        states = [procfs.state(pid) for pid in self._tree]
        code = self.job.wait(0) if self.job else None
        if self.job and self.job.subreaper_killed and code is not None:
            self.exit = self._exit(subreaper_killed=True)
        elif code is not None or (not self.job and states == ["dead"]):
            oom_killed = code in (None, _KILLED) and cgroup.oom_kills() > self._oom_kills
            if oom_killed and cgroup.kills_all_together():
                # The kernel is about to kill this process too. If it reported the rank first, the
                # rank and then the pod would count as two failures.
                time.sleep(OWN_DEATH_SECONDS)
            self.exit = self._exit(code=code, out_of_memory=oom_killed)
        elif "stopped" not in states:
            self._frozen_since = None
        elif self._frozen_since is None:
            self._frozen_since = time.monotonic()
        elif time.monotonic() - self._frozen_since > FROZEN_SECONDS:
            self.exit = self._exit(frozen=True)

    async def stalled_seconds(self) -> float:
        """How long the rank has been waiting in the same collective."""
        self.joining_seconds = 0.0
        if self.exit:
            return 0.0
        pid = self._working_pid()
        tree = (self.pid, *self._below)
        pids = {pid, *(each for each in tree if rundir.process_file(each, "lifted").exists())}
        asked = await asyncio.gather(*(ask_probe(each, ["progress"]) for each in pids))
        answers = dict(zip(pids, asked, strict=True))
        overdue = self._lifted_waits.overdue_seconds(answers, time.monotonic())
        return max(self._follow(pid, answers[pid]), overdue)

    def _follow(self, pid: int, answer: Any) -> float:
        """Note the progress of the process that runs the user's code, and return its wait."""
        if answer is None:  # No answer this time is no sign of progress.
            return 0.0
        self.joining_seconds = answer["join"]["seconds"] if answer["join"] else 0.0
        self._groups_begun, self._operations_begun = (pid, answer["groups_begun"]), answer["begun"]
        if not (pending := answer["pending"]):
            self._stall = None
            return 0.0
        if self._stall is None or self._stall[0] != pending:
            self._stall = (pending, time.monotonic())
        return self.waiting_seconds

    async def call_origin(self, call: int) -> int | None:
        """Where in the log the output of a call begins, once the rank has started that call."""
        if self._call[0] != call:
            self._call = await self.ask("call") or self._call
        return self._call[1] if self._call[0] == call else None

    async def stacks(self) -> RankStack:
        pid = self._lifted_waits.overdue_pid or self._working_pid()
        answer = await ask_probe(pid, ["stack"]) or {"frames": await _dumped_frames(pid)}
        frames = [stack.Frame(*frame) for frame in answer["frames"]]
        groups, join = answer.get("waiting_in", {}), answer.get("join")
        probed, groups_begun = self._groups_begun
        return RankStack(
            rank=self.rank,
            stack=stack.render(frames) or self._why_no_stack(),
            line=stack.own_line(frames) or self._why_no_stack(),
            waiting_in={name: compact(tuple(ranks)) for name, ranks in groups.items()},
            log_tail=self.log.tail(),
            join=Join(**join | {"members": compact(tuple(join["members"]))}) if join else None,
            groups_begun=answer.get("groups_begun", groups_begun if probed == pid else 0),
            leaving=self._leaving(answer.get("left", False), pid),
        )

    async def ask(self, *request: object, seconds: float = _PROBE_SECONDS) -> Any:
        """Ask the actor's probe. None if its threads cannot run just now."""
        return await ask_probe(self.pid, request, seconds)

    async def ask_script(self, *request: object, seconds: float) -> Any:
        """Ask the probe of the process that runs the user's code, be it the actor or a command."""
        return await ask_probe(self._working_pid(), request, seconds)

    def _exit(self, **how: Any) -> RankExit:
        exit = RankExit(
            self.rank,
            self.pid,
            time.time(),
            stopped_by_agent=self.stopped_by_agent,
            log_tail=self.log.tail(),
            refusal=world_notes.refusal(self.rank) if self.job else "",
            **how,
        )
        notes = exit_fault.recent_notes(self.rank, exit.time) if self.job else []
        return exit_fault.explain(exit, notes)

    def _leaving(self, left_groups: bool, working_pid: int) -> bool:
        """Whether a job's script has destroyed its groups or is exiting, with no peer's error."""
        if self.exit or not self.job:
            return False
        notes = exit_fault.recent_notes(self.rank, time.time())
        if any(note.fault is not Fault.OWN for note in notes):
            return False
        script_ended = self._groups_begun[1] > 0 and working_pid == self.pid
        return left_groups or script_ended or bool(notes)

    def _working_pid(self) -> int:
        self._below = subreaper.descendants(self.pid) if procfs.has_children(self.pid) else []
        if self.job:
            self._tree = self._below
        self._worker = working_pid(self.pid, self._below)
        return self._worker

    def _why_no_stack(self) -> str:
        if self.exit and not self.exit.frozen:
            return "(the process has ended)"
        if self._frozen_since is not None:
            return "(the process is stopped by a signal)"
        return "(no stack: the process is not running Python)"


def working_pid(root: int, below: Sequence[int] | None = None) -> int:
    """The script's process that uses torch, or else its first Python, or else `root`."""
    below = subreaper.descendants(root) if below is None else below
    kinds = ("sock", "stack")
    found = (pid for kind in kinds for pid in below if rundir.process_file(pid, kind).exists())
    return next(found, root)


async def ask_probe(pid: int, request: Sequence[object], seconds: float = _PROBE_SECONDS) -> Any:
    """The answer of a process's probe, or None if it gives none in time."""

    async def exchange() -> Any:
        path = rundir.process_file(pid, "sock")
        reader, writer = await asyncio.open_unix_connection(path, limit=1 << 22)
        with contextlib.closing(writer):
            writer.write(json.dumps(request).encode() + b"\n")
            return json.loads(await reader.readline())

    try:
        return await asyncio.wait_for(exchange(), seconds)
    except (OSError, ValueError, asyncio.TimeoutError):
        return None


async def _dumped_frames(pid: int) -> list[stack.Frame]:
    """Have the stack written from a signal handler, which works while the GIL is held."""
    dump = rundir.process_file(pid, "stack")
    # Without a handler, the signal would end the process.
    if procfs.catches(pid, stack.DUMP_SIGNAL) and procfs.state(pid) == "alive":
        with contextlib.suppress(OSError):
            os.truncate(dump, 0)
            os.kill(pid, stack.DUMP_SIGNAL)
            await asyncio.sleep(_PROBE_SECONDS)
            return stack.parse_dump(dump.read_text(errors="replace"))
    return []
