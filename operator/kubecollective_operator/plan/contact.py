"""What the operator concludes when it cannot reach a coordinator.

The fault may be on the operator's own path, such as a network policy, while the group works on. So
silence alone destroys nothing: a kubelet or the node controller must report a fault as well.
"""

from __future__ import annotations

from kubecollective.api import GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation, ObservedPod
from kubecollective_operator.plan import fencing, pod_problems

UNREACHABLE = "CoordinatorUnreachable"
#: How long the silence must last before the head counts as lost. The fault must last half as long.
UNREACHABLE_HEAD_SECONDS = 90
_STARTUP_SECONDS = 20


def is_pending(observed: Observation, status: GroupStatus) -> bool:
    """Whether the operator has just started, and has neither an answer nor an error yet."""
    connection = observed.connection
    return _is_known(observed, status) and not (connection.report or connection.error)


def is_lost(observed: Observation, status: GroupStatus) -> bool:
    return _is_known(observed, status) and bool(observed.connection.error)


def confirmation(observed: Observation, status: GroupStatus) -> str | None:
    """Return what a kubelet reports that confirms a long silence of the head, if anything."""
    head, since = observed.head, observed.connection.error_since
    if not (head and is_lost(observed, status)) or observed.now - since <= UNREACHABLE_HEAD_SECONDS:
        return None
    for name in (names.HEAD_CONTAINER, names.COORDINATOR_CONTAINER):
        if _stays_unready(observed, head, name):
            return f"its kubelet reports that the container {name} is not ready"
    workers = [pod for pod in observed.pods if pod.role and pod.node and not pod.terminating]
    if not all(_is_long_unready(observed, pod) for pod in workers):
        return None  # A worker that is ready has its head, whatever ails the others.
    for pod in workers:
        # Ray ends in a pod that is cut off from the head, and cannot start again.
        crash = pod.container(names.WORKER_CONTAINER).crash
        if crash and crash.time > since and _stays_unready(observed, pod, names.WORKER_CONTAINER):
            return f"Ray has ended in pod {pod.name}, and has not joined the head again"
    return None


def describe_loss(observed: Observation, status: GroupStatus) -> Cause:
    head = observed.head
    assert head
    known = fencing.out_of_reach(observed, status) or pod_problems.problem_of(observed, head)
    return known or Cause(
        UNREACHABLE,
        f"The operator has lost contact with the head pod {head.name}: "
        f"{observed.connection.error}. The group may still be working, so it is left alone unless "
        "a kubelet reports a fault too.",
    )


def never_answered(observed: Observation) -> Cause | None:
    """Report a new coordinator that has had the time to start, unless its probe fails too."""
    head, connection = observed.head, observed.connection
    if head is None or not connection.error or head.container(names.COORDINATOR_CONTAINER).unready:
        return None
    if observed.now - connection.error_since <= _STARTUP_SECONDS:
        return None
    return Cause(UNREACHABLE, f"No answer from the head pod {head.name}: {connection.error}")


def _is_known(observed: Observation, status: GroupStatus) -> bool:
    head, recorded = observed.head, status.coordinator
    return head is not None and recorded is not None and recorded.pod == head.name


def _stays_unready(observed: Observation, pod: ObservedPod, container: str) -> bool:
    return _is_long_unready(observed, pod) and pod.container(container).unready


def _is_long_unready(observed: Observation, pod: ObservedPod) -> bool:
    since = pod.unready_since
    return since is not None and observed.now - since > UNREACHABLE_HEAD_SECONDS / 2
