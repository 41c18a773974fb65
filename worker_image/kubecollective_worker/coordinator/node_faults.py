"""Tells a node that keeps failing from a script that does. All functions here are pure.

A bug in one rank fails on the same node each time, too. So a node is at fault only if it has failed
in the same way while it held different ranks, and no other node has failed in that way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from kubecollective_worker.contracts.protocol import NOT_RETRIED

#: Older failures say nothing of a new one.
WINDOW_SECONDS = 6 * 3600.0


@dataclass(frozen=True)
class NodeFailure:
    time: float
    node: str
    #: The first rank of the pod that failed.
    first_rank: int
    reason: str
    exit_code: int | None = None
    #: The role ran on no other node, so none had the chance to fail.
    alone: bool = False


class Verdict(Enum):
    NONE = "none"
    #: Give the node other ranks, so that the next failure shows what it follows.
    MOVE_RANKS = "move ranks"
    AVOID = "avoid"


def recent(failures: Sequence[NodeFailure], now: float) -> list[NodeFailure]:
    return [failure for failure in failures if now - failure.time < WINDOW_SECONDS]


def judge(latest: NodeFailure, earlier: Sequence[NodeFailure], limit: int) -> Verdict:
    """What to do about the node of the latest failure. `limit` is `avoidNodeAfterFailures`."""
    kind = (latest.reason, latest.exit_code)
    alike = [latest, *(f for f in recent(earlier, latest.time) if (f.reason, f.exit_code) == kind)]
    if not limit or any(failure.node != latest.node for failure in alike):
        return Verdict.NONE
    if latest.reason in NOT_RETRIED:  # Our own verification found it, and will not run again.
        return Verdict.AVOID
    if len({failure.first_rank for failure in alike if not failure.alone}) > 1:
        return Verdict.AVOID if len(alike) >= limit else Verdict.NONE
    return Verdict.MOVE_RANKS if len(alike) >= limit - 1 else Verdict.NONE
