"""The spec's `recovery` and `timeouts`. `spec.py` says how to add a field."""

from typing import Annotated, Literal

from pydantic import Field

from kubecollective.api.fields import MAX_INT32, Seconds, amount
from kubecollective.api.model import Model


class Snapshots(Model):
    memory: int | Annotated[str, Field(max_length=32)]
    """The most that each worker pod holds, such as `64Gi`. It is added to the pod's memory request
    and limit, so changing it replaces the pods. A pod needs twice `copies` times its share of the
    state."""

    copies: int = Field(default=2, ge=1, le=8)
    """How many pods hold each part of a snapshot, with the one that made it. They are on different
    nodes if the role has that many."""

    @property
    def memory_bytes(self) -> int:
        return max(amount(self.memory), 1)


class Recovery(Model):
    max_restarts: int = Field(default=3, ge=0, le=MAX_INT32)
    """How many failures the group recovers from. The next one makes it Failed. `status.restarts`
    holds the count."""

    fail_on_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] = Field(
        default_factory=list, max_length=255
    )
    """Exit codes of `command` that fail the group at once, without a restart."""

    hang_timeout_seconds: Seconds = 600
    """How long ranks may wait for another, as in a collective, before that is a failure."""

    stall_timeout_seconds: Seconds | None = None
    """A job in which no rank ends a step or begins a collective for this long has failed. That
    includes the time before its first step. By default a stall is only reported."""

    standby: bool = True
    """Keep standby processes, with torch already imported, to replace failed ranks faster: one in
    each pod of a warm role, or on NCCL one for each rank. They use host memory, but no GPU memory.
    Jobs have none."""

    healthy_after_seconds: Seconds = 600
    """When a warm group has been Ready for this long, `status.restarts` is reset to 0. For a job,
    see `resetRestartsAfterSeconds`."""

    reset_restarts_after_seconds: Seconds | None = None
    """When a job has run for this long without a failure, `status.restarts` is reset to 0. By
    default it never is. Set it well above `hangTimeoutSeconds`, or a job that always hangs is
    restarted for ever."""

    shrink_after_seconds: int = Field(default=30, ge=0, le=MAX_INT32)
    """How long an elastic role waits for a missing pod before it goes on without it."""

    lease_seconds: int = Field(default=10, ge=5, le=30)
    """In a role with `spares` or `minReplicas`, how long a pod's ranks may run without contact with
    the head. The role goes on without the pod 2 s after that. A shorter time recovers sooner from a
    lost node, and a longer one outlasts longer faults of the network."""

    avoid_node_after_failures: Annotated[int, Field(ge=1, le=100)] | None = None
    """Keep the group off a node that has caused this many failures of one kind, which no other node
    has. By default no node is avoided. Removing this field clears `status.avoidedNodes`."""

    on_straggler: Literal["Report", "Replace"] = "Report"
    """With `Replace`, a spare takes over from a pod whose rank keeps the others waiting."""

    snapshots: Snapshots | None = None
    """Keep recent snapshots of a script's `kc.State` in the pods' memory, so that a failure loses
    seconds of training."""


class Timeouts(Model):
    provisioning_seconds: Seconds = 900
    """How long the pods may take to run and join Ray. After that the group gets the `Stalled`
    condition. It still becomes Ready once the cause is fixed."""

    rendezvous_seconds: Seconds = 120
    """How long the ranks may take to connect to each other and pass verification."""

    teardown_seconds: Seconds = 30
    """How long a graceful shutdown of the ranks and pods may take, on top of a job's stop time.
    After that the pods are deleted by force."""

    stop_seconds: Seconds | None = None
    """A job's stop time: how long its ranks get from SIGTERM to SIGKILL, to save their work, when
    it is preempted, suspended, replaced or deleted. Defaults to `terminationGracePeriodSeconds` in
    the role's template, or without that to half of `teardownSeconds`. A warm role has none. Pods
    keep the grace period that they were created with, so a value raised later does not give more
    time to a pod that Kubernetes stops."""

    run_seconds: Seconds | None = None
    """How long a job may run, from `status.startTime` and through all its restarts. After that it
    is stopped, with its stop time, and is Failed with the reason `DeadlineExceeded`."""
