"""Decides which pods to delete by force, because KubeRay replaces a pod only once it is gone."""

from __future__ import annotations

from kubecollective.api import GroupStatus
from kubecollective_operator.model.observation import Observation, ObservedPod
from kubecollective_operator.plan import placement

#: A kubelet needs a second or two to remove a pod whose containers have stopped.
STUCK_SECONDS = 10


def pods_to_replace(observed: Observation, status: GroupStatus) -> list[ObservedPod]:
    """Return the pods of a running group that will not work again, and will not go away."""
    report = observed.connection.report
    abandoned = {uid for role in (report.roles if report else ()) for uid in role.abandoned}
    lost = lost_with_node(observed, status)
    return [
        pod
        for pod in observed.pods
        # A terminating pod may be saving a job's work.
        if (pod.uid in abandoned and not pod.terminating)
        or pod.name in lost
        or (pod.is_cpu_pod and observed.on_dead_node(pod))
        or is_stuck(observed, pod)
    ]


def unwanted(observed: Observation, status: GroupStatus) -> list[ObservedPod]:
    """Return the worker pods that were too slow, or are on an avoided node."""
    report = observed.connection.report
    roles = report.roles if report else ()
    retired = {spare.uid for role in roles for spare in role.spares if spare.retired}
    avoided = status.avoided_nodes or ()
    return [
        pod
        for pod in observed.pods
        if pod.role and not pod.terminating and (pod.uid in retired or pod.node in avoided)
    ]


def lost_with_node(observed: Observation, status: GroupStatus) -> set[str]:
    """Return the names of the worker pods on nodes that are not ready, unless they answer.

    A pod that answers its coordinator works on while only its kubelet is down, or it saves its job
    while its node shuts down.
    """
    on_dead_nodes = {pod.name for pod in observed.pods if pod.role and observed.on_dead_node(pod)}
    return on_dead_nodes - _answering(observed, status) if on_dead_nodes else set()


def _answering(observed: Observation, status: GroupStatus) -> set[str]:
    found = set()
    for role in status.workers:
        told = placement.report_of(observed, role.role)
        if told and (told.members or told.spares):
            uids = {u for u, flag in zip(told.members, told.answering, strict=False) if flag == "1"}
            uids |= {spare.uid for spare in told.spares if spare.answers}
            found |= {pod.name for pod in observed.pods if pod.uid in uids}
        elif told:
            ranks = observed.group.spec.role(role.role).ranks
            heard = {index * ranks for index, flag in enumerate(told.answering) if flag == "1"}
            found |= {pod.name for pod in role.pods if told.joined or pod.first_rank in heard}
    return found


def is_stuck(observed: Observation, pod: ObservedPod) -> bool:
    """Whether a deleted pod stays although its containers have stopped.

    A finalizer does that, and so does a volume or a network that the kubelet cannot tear down.
    """
    if pod.deleted is None or any(container.running for container in pod.containers):
        return False
    ends = (container.crash.time for container in pod.containers if container.crash)
    return observed.now - max([pod.deleted, *ends]) >= STUCK_SECONDS
