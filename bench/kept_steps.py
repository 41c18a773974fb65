"""Works out overhead, goodput and redone work from the log of `programs/kept_training.py`."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

#: So long after a script's start, the processes for the next attempt may still be preloading.
SETTLING_SECONDS = 12


class Step(NamedTuple):
    rank: int
    pid: int
    number: int
    began: float
    ended: float
    #: Whether a snapshot or a checkpoint was being written as it began.
    is_saving: bool
    script_started: float


def read(folder: Path) -> list[Step]:
    lines = (folder / "steps").read_text().splitlines(True) if (folder / "steps").exists() else []
    return [Step(*json.loads(line)) for line in lines if line.endswith("\n")]


@dataclass(frozen=True)
class Window:
    """The steps that ended within some time."""

    steps: Sequence[Step]

    @classmethod
    def of(cls, steps: Sequence[Step], start: float, end: float) -> "Window":
        return cls([step for step in steps if start <= step.ended <= end])

    @property
    def first_ranks(self) -> list[Step]:
        return [step for step in self.steps if step.rank == 0]

    @property
    def seconds(self) -> float:
        return self.first_ranks[-1].ended - self.first_ranks[0].ended

    @property
    def plain_step(self) -> float:
        """The mean time of the loop's body, in the steps that nothing else ran beside.

        It is from the last rank's beginning to the last rank's end. One rank's own time would
        depend on whether it waits for the others within a step or between two.
        """
        busy = {step.number + near for step in self.steps if step.is_saving for near in (0, 1)}
        plain: dict[int, list[Step]] = defaultdict(list)
        for step in self.steps:
            if step.number not in busy and step.began > step.script_started + SETTLING_SECONDS:
                plain[step.number].append(step)
        return statistics.mean(
            max(step.ended for step in ranks) - max(step.began for step in ranks)
            for ranks in plain.values()
        )

    def lost_seconds(self, plain_step: float) -> float:
        """The time that did not go into the steps by which the training has advanced."""
        return (
            self.seconds - (self.first_ranks[-1].number - self.first_ranks[0].number) * plain_step
        )

    @property
    def saves(self) -> list[int]:
        """The numbers of the steps before which a save began."""
        busy = {step.number for step in self.steps if step.is_saving}
        return sorted(number for number in busy if number - 1 not in busy)

    def redone(self) -> list[tuple[int, int]]:
        """For each restart: the steps made again, and the longest interval before it."""
        attempts = [list(each) for _, each in itertools.groupby(self.first_ranks, lambda s: s.pid)]
        found = []
        for before, after in itertools.pairwise(attempts):
            started = before[0].script_started
            saves = Window([s for s in self.steps if abs(s.script_started - started) < 5]).saves
            interval = max((b - a for a, b in itertools.pairwise(saves)), default=0)
            found.append((before[-1].number + 1 - after[0].number, interval))
        return found
