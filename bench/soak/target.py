"""What the soak needs of a running group, and the spec that it runs."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Protocol

import kubecollective as kc
from bench.soak.faults import JOB
from bench.soak.shared_folder import MODULE
from kubecollective.api import GroupStatus, PodStatus

Json = dict[str, Any]

PODS, RANKS_PER_POD = 2, 2
#: What a role has for the loss of a pod, by the value of `--members`.
MEMBERS: dict[str, Json] = {
    "fixed": {},
    "spare": {"spares": 1, "preload": True},
    "elastic": {"minReplicas": 1, "preload": True},
}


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
    """The deadlines, in seconds."""

    #: A step of the soak that takes longer is a hang.
    step: int = 120
    #: How long after a group is Ready again its blame and its Events may arrive.
    report: int = 5
    #: `hangTimeoutSeconds`. It must outlast a strike during a recovery, and the difference between
    #: a job's ranks in importing torch.
    hang: int = 4
    rendezvous: int = 20
    teardown: int = 6

    def times(self, factor: int) -> "Limits":
        return Limits(*(factor * seconds for seconds in astuple(self)))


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
            "hangTimeoutSeconds": limits.hang,
            "shrinkAfterSeconds": 0,
        },
        "timeouts": {"rendezvousSeconds": limits.rendezvous, "teardownSeconds": limits.teardown},
    }
