"""Stands in for the timeouts that `process_groups.timeouts` has lifted.

Hang detection follows one process of a rank, and takes progress in any process group as progress.
torch's timeout holds for each group of each process, so this times each of them by itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class LiftedWaits:
    def __init__(self) -> None:
        #: By pid, and then by a group's name and its last finished number: since when it waits.
        self._since: dict[int, dict[tuple[str, int], float]] = {}
        #: The process of the wait that `overdue_seconds` found last.
        self.overdue_pid: int | None = None

    def overdue_seconds(self, answers: Mapping[int, Any], now: float) -> float:
        """The longest wait that has outlasted its group's own timeout, or 0.

        `answers` has each process's answer to "progress", or None if it gave none this time.
        """
        before, longest, self.overdue_pid = self._since, 0.0, None
        self._since = {pid: before.get(pid, {}) for pid in answers}
        for pid, answer in answers.items():
            if answer is None:
                continue
            waits = (wait for wait in answer["pending"].items() if wait[0] in answer["lifted"])
            self._since[pid] = {wait: self._since[pid].get(wait, now) for wait in waits}
            for (name, _), since in self._since[pid].items():
                if now - since >= max(answer["lifted"][name], longest):
                    longest, self.overdue_pid = now - since, pid
        return longest
