"""One loop over steps: it restores, takes snapshots between steps, and saves at a planned stop."""

from __future__ import annotations

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Mapping

from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.contracts.snapshots import (
    SNAPSHOTS_VARIABLE,
    STOP_ORDER_SECONDS,
    PartId,
    SnapshotId,
    Stop,
)
from kubecollective_worker.host import loop_notes, rundir
from kubecollective_worker.process_groups import origins
from kubecollective_worker.rank.state import start
from kubecollective_worker.rank.state.capture import Stateful
from kubecollective_worker.rank.state.checkpoints import Checkpoints
from kubecollective_worker.rank.state.pace import Pace
from kubecollective_worker.rank.state.plan import Plan
from kubecollective_worker.rank.state.restore import Stored
from kubecollective_worker.rank.state.world import World
from kubecollective_worker.rank.state.writer import Outcome, Writer
from kubecollective_worker.rank.training import tracker
from kubecollective_worker.snapshot_store.client import StoreClient

#: How long a rank that has saved waits for the SIGTERM, so that it begins no further step.
_SIGTERM_SECONDS = 1.0
_NANOSECOND = 1e-9

#: For the script, or for the latest call: how many `State`s have had each set of names.
_made: dict[str, Counter[frozenset[str]]] = {}


def next_number(objects: Mapping[str, Stateful]) -> int:
    """Count a new `State`. The same code gives it the same number after a failure."""
    call = origin.call.id if (origin := origins.current()) else ""
    if call not in _made:
        _made.clear()
    counts = _made.setdefault(call, Counter())
    counts[frozenset(objects)] += 1
    return counts[frozenset(objects)]


class Loop:
    """Every rank calls each method, at the same step. Only `close` needs no other rank."""

    def __init__(
        self,
        objects: Mapping[str, Stateful],
        number: int,
        checkpoints: Checkpoints | None,
        position: start.Position,
    ) -> None:
        """When this returns, the objects are at `position.step`."""
        self.pace = Pace()
        self._checkpoints, self._position, self._world = checkpoints, position, World()
        self._writer: Writer | None = None
        self._stored: Stored | None = None
        self._epoch: int | None = None
        #: The rank under which the agent knows a job's script. None in a warm role.
        self._job_rank: int | None = None
        #: The step of the snapshot that is being taken, and how many have been.
        self._taking: int | None = None
        self._taken = self._unpolled_steps = 0
        self._polled_at: float | None = None
        self._poll_seconds, self._last_error = 0.0, ""
        if os.environ.get(SNAPSHOTS_VARIABLE):
            self._begin_with_snapshots(objects, number)
        elif checkpoints:
            start.Start(objects, checkpoints, position, self._world).without_snapshots()
        elif rundir.VARIABLE in os.environ and not position.is_known:
            self._world.say(
                "kc.State takes no snapshots here. They need recovery.snapshots, in a job or a call"
            )
        position.is_known, position.left_in_epoch = True, None

    def between_steps(self) -> None:
        """Call it when the objects are at `position.step`, and no step has been begun on them."""
        self._unpolled_steps += 1
        if self._writer and self._unpolled_steps >= self.pace.steps_between_polls:
            self._poll(self._writer)

    def finish(self) -> None:
        """The steps are done. A failure after this has no step to make again."""
        if self._writer and self._world.any(self._is_asked_to_stop()):
            self._stop(self._writer)
        elif self._writer and self._position.step != (self._position.snapshot_step or 0):
            self._take_last(self._writer)

    def close(self, within_step: bool = False) -> None:
        self._position.left_in_epoch = self._epoch if within_step else None
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
            if self._job_rank is not None:
                loop_notes.end(self._job_rank)

    def _begin_with_snapshots(self, objects: Mapping[str, Stateful], number: int) -> None:
        world, (address, settings) = self._world, StoreClient().settings()
        if world.size != settings.world_size:
            raise RuntimeError(
                f"kc.State needs torch's default process group, with all {settings.world_size} "
                "ranks of the role. Call init_process_group before the loop"
            )
        key = start.key_of(objects, number, world)
        stored = Stored(key, world, address, settings)
        self._stored, self._epoch = stored, settings.epoch
        starting = start.Start(objects, self._checkpoints, self._position, world, settings.epoch)
        starting.with_snapshots(stored, settings)
        if not settings.on_other_nodes and not self._position.step:
            world.say(
                f"the role has too few nodes for {settings.copies} copies of each snapshot, so "
                "losing a node may lose it"
            )
        first = PartId(key, SnapshotId(settings.epoch, stored.last_serial + 1), world.rank)
        self._writer = Writer(objects, world, first, self._position.snapshot)
        if rank := os.environ.get("KUBECOLLECTIVE_RANK"):
            self._job_rank = int(rank)
            loop_notes.begin(self._job_rank, bool(self._checkpoints and self._checkpoints.save))

    def _poll(self, writer: Writer) -> None:
        now, steps, earlier = time.monotonic(), self._unpolled_steps, self._polled_at
        busy, outcome = writer.is_busy, writer.outcome() or Outcome()
        stop, any_busy, failed, *times = self._world.maximum(
            self._is_asked_to_stop(),
            busy,
            bool(outcome.error),
            *(
                round(seconds / _NANOSECOND)
                # The rank that came last to a poll has waited for nothing else.
                for seconds in (now - (earlier or now), -self._poll_seconds, *outcome[1:])
            ),
        )
        window, least_poll, blocking, lasting = (each * _NANOSECOND for each in times)
        self._polled_at, self._poll_seconds, self._unpolled_steps = now, time.monotonic() - now, 0
        if stop:
            self._stop(writer)
        elif earlier is None:
            self._warn_of_tight_memory(writer.prepare())  # Only now has an optimizer its state.
            self._report()
            self._polled_at = time.monotonic()
        else:
            self.pace.polled(steps, window, -least_poll)
            if any_busy:
                return
            if self._taking is not None:
                self.pace.snapshot_ended(blocking, lasting)
                self._conclude(writer, outcome, not failed)
                if self._taken == 1:
                    return  # The second buffer is yet to be mapped.
            if self.pace.is_due:
                self.pace.snapshot_began()
                self._take(writer)

    def _is_asked_to_stop(self) -> bool:
        return self._job_rank is not None and loop_notes.is_asked_to_stop(self._job_rank)

    def _warn_of_tight_memory(self, plan: Plan) -> None:
        assert self._stored
        if plan.evenly:
            self._world.say(
                "recovery.snapshots.memory is too small to have every copy on another node, so "
                "losing a node may lose a snapshot"
            )
        lacking = self._stored.other_bytes - plan.spare_bytes
        if lacking > 0 and self._job_rank is not None:
            self._world.say(
                "the snapshot of another kc.State will be dropped to make room, so a failure will "
                f"repeat its steps. Add {math.ceil(lacking / MIB)}Mi to recovery.snapshots.memory"
            )

    def _take(self, writer: Writer, is_final: bool = False) -> None:
        self._taking = self._position.step
        writer.take(self._taking, is_final)

    def _conclude(
        self, writer: Writer, own: Outcome, is_whole: bool, is_last: bool = False
    ) -> None:
        writer.conclude(is_whole, is_last)
        if is_whole:
            self._position.snapshot, self._position.snapshot_step = writer.whole, self._taking
            self._report()
        elif own.error and own.error != self._last_error:
            message = f"the snapshot of step {self._taking} does not count: {own.error}"
            print(f"kubecollective: {message}", file=sys.stderr, flush=True)
        self._taking, self._taken, self._last_error = None, self._taken + 1, own.error

    def _report(self) -> None:
        if step := self._position.snapshot_step:
            tracker.of_process().snapshot_whole(step)

    def _take_last(self, writer: Writer) -> bool:
        """Take a snapshot of this step, and wait for it. Returns whether it is whole."""

        def wait(is_last: bool) -> bool:
            outcome = writer.outcome(block=True) or Outcome()
            is_whole = not self._world.any(bool(outcome.error))
            self._conclude(writer, outcome, is_whole, is_last)
            return is_whole

        if self._taking is not None:
            wait(is_last=False)
        self._take(writer, is_final=True)
        if is_whole := wait(is_last=True):
            assert self._stored
            self._stored.keep_only(writer.whole)  # Makes room for what other pods hand over.
        return is_whole

    def _stop(self, writer: Writer) -> None:
        step, checkpoints = self._position.step, self._checkpoints

        def some_pod_stays() -> bool:
            return not self._world.any(_stop_order() is Stop.CHECKPOINT)

        # A suspension may begin while the snapshot is taken.
        if some_pod_stays() and self._take_last(writer) and some_pod_stays():
            self._world.say(f"stopping, with a snapshot of step {step}")
        elif checkpoints and checkpoints.save:
            checkpoints.save(step)
            self._world.any(False)  # No rank gets its SIGTERM while another still needs it.
            self._world.say(f"stopping, with a checkpoint of step {step}")
        else:
            self._world.say(f"stopping at step {step}, with no place for a checkpoint")
        self.close()
        time.sleep(_SIGTERM_SECONDS)


def _stop_order() -> Stop | None:
    """Another rank's pod may have had its order a moment before this one."""
    deadline = time.monotonic() + STOP_ORDER_SECONDS
    while not (stop := StoreClient().settings()[1].stop) and time.monotonic() < deadline:
        time.sleep(0.01)
    return stop
