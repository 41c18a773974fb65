"""Starts the processes of a pod's job, and with `preload`, those that wait for the next attempt."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kubecollective_worker.contracts.progress import SAVED_STEP_VARIABLE
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.snapshots import SNAPSHOTS_VARIABLE
from kubecollective_worker.host import rundir
from kubecollective_worker.host.process import Process
from kubecollective_worker.rank import torchrun
from kubecollective_worker.rank.preload.starter import Command, ImportRecord, Starter

#: Preloading leaves the CPU to the attempt until its first step, or for so long.
PRELOAD_DELAY_SECONDS = 10.0


@dataclass(frozen=True)
class Launch:
    """One start of a job."""

    command: tuple[str, ...]
    master: Address
    run_id: str
    restarts: int
    max_restarts: int
    #: The command means to make another world than the role's.
    own_world: bool = False
    #: The last step at which an earlier attempt saved.
    saved_step: int = 0
    snapshots: bool = False


class JobStarter:
    def __init__(self) -> None:
        #: By local rank. Empty without `preload`.
        self._starters: dict[int, Starter] = {}
        self._started = 0.0

    def start(self, info: RankInfo, launch: Launch, log: Path) -> Process:
        rundir.forget_rank(info.rank)
        command = _command(info, launch, log)
        self._started = time.monotonic()
        return self._starter(info).start(command) if info.preload else command.start()

    def import_records(self) -> list[ImportRecord]:
        records = [starter.import_record() for _, starter in sorted(self._starters.items())]
        return list(filter(None, records)) if all(records) else []

    def preload(self, info: RankInfo, launch: Launch, log: Path, record: ImportRecord) -> None:
        self._starter(info).prepare_from(record, _command(info, launch, log))

    def while_running(self, has_stepped: Callable[[], bool]) -> None:
        """Call it now and then while all of the attempt's ranks run.

        So an attempt that fails at once, as perhaps from preloading, is followed by a cold one.
        """
        overdue = time.monotonic() - self._started >= PRELOAD_DELAY_SECONDS
        if self._starters and (overdue or has_stepped()):
            for starter in self._starters.values():
                starter.prepare()

    def stop_preloading(self) -> None:
        for starter in self._starters.values():
            starter.stop()

    def _starter(self, info: RankInfo) -> Starter:
        return self._starters.setdefault(info.local_rank, Starter(info.local_rank))


def _command(info: RankInfo, launch: Launch, log: Path) -> Command:
    environment = torchrun.environment(
        info, launch.master, launch.run_id, launch.restarts, launch.max_restarts
    )
    if not launch.own_world:
        environment |= torchrun.world_guards(info, launch.command)
    environment[SAVED_STEP_VARIABLE] = str(launch.saved_step)
    if launch.snapshots:
        environment[SNAPSHOTS_VARIABLE] = "1"
    return Command(launch.command, environment, log=log)
