"""What the soak needs of a running group, and the spec that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import kubecollective as kc
from bench.soak.faults import JOB
from bench.soak.shared_folder import MODULE
from kubecollective.api import GroupStatus, PodStatus

Json = dict[str, Any]

PODS, RANKS_PER_POD = 2, 2


class Target(Protocol):
    """A running group, on a cluster or on this host."""

    def connect(self) -> kc.Group: ...

    def statuses(self) -> Sequence[GroupStatus]:
        """Every version of its status so far."""

    def events(self) -> Sequence[Json] | None:
        """Its Events so far, or None where there are no Events."""

    def strike(self, action: str, pod: PodStatus) -> PodStatus | None:
        """Take one of the outside actions in `faults`, and return the worker pod that it struck.

        That is `pod` if there is a choice.
        """

    def restart_delay(self) -> float:
        """The longest that a container may now have to wait to be restarted, in seconds."""

    def kibibytes(self) -> int:
        """The memory of the coordinator and of every agent."""

    def save_logs(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Limits:
    """The deadlines in seconds, all of which grow with `patience`."""

    patience: float = 1

    @property
    def step(self) -> float:
        """A step of the soak that takes longer is a hang."""
        return 120 * self.patience

    @property
    def report(self) -> float:
        """How long after a group is Ready again its blame and its Events may arrive."""
        return 5 * self.patience


def pod_of(rank: int, status: GroupStatus) -> PodStatus:
    return [pod for pod in status.workers[0].pods if pod.first_rank <= rank][-1]


def spec(group: str, limits: Limits, **role: Any) -> Json:
    """The spec of a group that runs the workload. `role` adds to its role, or overrides it."""
    program: Json = {"actor": f"{MODULE}:Actor"}
    if group == JOB:
        program = {"command": ["python", "-m", MODULE]}
    return {
        "workers": [{"replicas": PODS, "ranksPerPod": RANKS_PER_POD, **program, **role}],
        "recovery": {
            "maxRestarts": 1_000_000,
            # A job's ranks import torch at different speeds, and the first then waits for the last.
            "hangTimeoutSeconds": round((5 if group == JOB else 1) * limits.patience),
        },
        "timeouts": {
            "rendezvousSeconds": round(20 * limits.patience),
            "teardownSeconds": round(6 * limits.patience),
        },
    }
