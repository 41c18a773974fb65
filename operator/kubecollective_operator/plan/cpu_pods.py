"""Reports and resizes a group's CPU pods. The ranks never wait for them, nor fail with them."""

from __future__ import annotations

from collections.abc import Iterator

from kubecollective.api import CPU_GROUP, CpuPodsStatus, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Observation, ObservedPod
from kubecollective_operator.plan import conditions, pod_problems
from kubecollective_operator.plan.actions import ResizeRole
from kubecollective_worker.contracts.protocol import MAX_MESSAGE


def update_status(observed: Observation, status: GroupStatus) -> GroupStatus:
    wanted = observed.group.spec.cpu_pods
    if wanted is None:
        return conditions.update(status, cpu_pods=None)
    pods = [pod for pod in _pods(observed) if not pod.terminating]
    problems = [pod_problems.problem_of(observed, pod) for pod in pods if not _is_ready(pod)]
    if len(pods) < wanted.replicas:
        problems.append(pod_problems.refused(observed))
    message = next((problem.message[:MAX_MESSAGE] for problem in problems if problem), None)
    found = CpuPodsStatus(ready=sum(map(_is_ready, pods)), message=message)
    return conditions.update(status, cpu_pods=found)


def are_missing(observed: Observation) -> bool:
    wanted = observed.group.spec.cpu_pods
    return wanted is not None and sum(map(_is_ready, _pods(observed))) < wanted.replicas


def resize(observed: Observation) -> Iterator[ResizeRole]:
    """Yield the change of their number, if one is due. The least useful pods are the ones to go."""
    cluster, wanted = observed.cluster, observed.group.spec.cpu_pods
    if cluster and wanted and cluster.replicas.get(CPU_GROUP) not in (None, wanted.replicas):
        pods = sorted(_pods(observed), key=lambda p: (p.terminating, not _is_ready(p), p.created))
        surplus = tuple(pod.name for pod in pods[wanted.replicas :])
        yield ResizeRole(cluster, CPU_GROUP, wanted.replicas, surplus)


def _pods(observed: Observation) -> list[ObservedPod]:
    return sorted((pod for pod in observed.pods if pod.is_cpu_pod), key=lambda pod: pod.name)


def _is_ready(pod: ObservedPod) -> bool:
    ray = pod.container(names.WORKER_CONTAINER)
    return ray.running and not (ray.unready or pod.terminating or pod.unready_since)
