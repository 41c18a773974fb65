"""Says which pod a group waits for and why, with the scheduler's, kubelet's or KubeRay's words."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from kubecollective.api import Role
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    Cause,
    Crash,
    Observation,
    ObservedContainer,
    ObservedPod,
)
from kubecollective_operator.plan import crashes

WAITING_FOR_PODS = Cause("WaitingForPods", "Waiting for the pods to run and join Ray.")

#: KubeRay creates the pods of a new RayCluster well within this time.
_KUBERAY_TIMEOUT_SECONDS = 15
#: A younger pod is not named, or the status would change for each one that comes up.
SLOW_POD_SECONDS = 10
#: KubeRay's init container tries the head every few seconds.
HEAD_SEARCH_SECONDS = 60
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", "")
_IMAGE_CHECK_FAILURE = re.compile(
    r"^(NoRay|NoTorch|NoBash|OldPython|OldRay|OldTorch|UnknownGpus): (.*)$", re.MULTILINE
)
_GENERATED_SUFFIX = re.compile(r'(pods "[-a-z0-9]+-)[a-z0-9]{5}"')


def diagnose(observed: Observation) -> Cause | None:
    """Return the first problem that holds the group up. The head's come first."""
    roles = observed.group.spec.workers
    return of_pods(observed, [role.role for role in roles if not _can_do_without(observed, role)])


def of_pods(observed: Observation, roles: Sequence[str]) -> Cause | None:
    """As `diagnose`, for the head and these roles, even if they could do without the pod."""
    pods = _head_first(observed.pods)
    for pod in pods:
        relevant = pod.role is None or pod.role in roles
        if relevant and not pod.terminating and (cause := problem_of(observed, pod)):
            return cause
    cluster = observed.cluster
    if roles and not _only_cpu_pods_are_missing(observed) and (cause := refused(observed)):
        return cause
    if cluster and not pods and observed.now - cluster.created > _KUBERAY_TIMEOUT_SECONDS:
        return Cause(
            "KubeRayMissing",
            f"KubeRay has made no pods for the RayCluster {cluster.name}. Check that its operator "
            "runs and watches this namespace, and look at the RayCluster's Events.",
        )
    return None


def refused(observed: Observation) -> Cause | None:
    """Return why KubeRay cannot create a pod, if it cannot."""
    if not (observed.cluster and (error := observed.cluster.creation_error)):
        return None
    # Drop the random suffix of the pod's name, or each attempt would change the status.
    message = _GENERATED_SUFFIX.sub(r'\1"', error.message)
    if "must specify" in message:
        message += ". Set them in the `resources` of that role or of the head."
    return Cause("QuotaExceeded" if "quota" in message else "PodsRefused", message)


def wait(observed: Observation, roles: Sequence[str]) -> Cause:
    """Name a pod that these roles are waiting for, when nothing is known to be wrong with it."""
    pods = _head_first(pod for pod in observed.pods if pod.role is None or pod.role in roles)
    slow = [pod for pod in pods if observed.now - (pod.deleted or pod.created) >= SLOW_POD_SECONDS]
    for pod in slow:
        if what := _activity(observed, pod):
            return Cause(WAITING_FOR_PODS.reason, f"Waiting for pod {pod.name}: {what}")
    if not slow or len(slow) < len(pods):
        return WAITING_FOR_PODS
    role = observed.group.spec.role(roles[0])
    own = [pod.name for pod in pods if pod.role == role.role]
    if len(own) < role.least_replicas:
        what = f"KubeRay has made {len(own)} of the {role.pod_count} pods of role {role.role}."
    else:
        which = f"pod {own[0]}" + (f", or another of role {role.role}," if own[1:] else "")
        what = f"Ray runs in {which} but the coordinator has not heard from its agent."
    return Cause(WAITING_FOR_PODS.reason, what)


def first_being_created(pods: Iterable[ObservedPod], now: float) -> ObservedPod | None:
    """Return a slow pod that has no running container, and no word from the scheduler against it.

    Only Events say what it lacks, such as a volume or a ResourceClaimTemplate.
    """
    slow = (pod for pod in _head_first(pods) if now - pod.created >= SLOW_POD_SECONDS)
    return next((pod for pod in slow if not (pod.unschedulable or _has_begun(pod))), None)


def cannot_start(crash: Crash) -> bool:
    """Whether the image caused the crash, so that a new pod would fail in the same way."""
    return crash.exit_code == os.EX_CONFIG or crash.reason in ("StartError", "ContainerCannotRun")


def problem_of(observed: Observation, pod: ObservedPod) -> Cause | None:
    if pod.unschedulable:
        return Cause(pod.unschedulable.reason, f"Pod {pod.name}: {pod.unschedulable.message}")
    if observed.on_dead_node(pod):
        return Cause("NodeLost", f"Pod {pod.name}: its node {pod.node} is not ready.")
    for container in pod.containers:
        if cause := _container_problem(container):
            where = f"Pod {pod.name}, container {container.name}"
            return Cause(cause.reason, f"{where}: {cause.message}")
    event = observed.pod_events.get(pod.name)
    if event and event.warning:
        reason = event.reason if event.reason.isalnum() else WAITING_FOR_PODS.reason
        return Cause(reason, f"Pod {pod.name}: {event.message}")
    if _cannot_find_head(observed, pod):
        return Cause(
            "HeadUnreachable",
            f"Pod {pod.name}: it cannot reach the head at {names.head_service(observed.group)}, "
            "though Ray runs there. Check that the name resolves in the pod, and that no network "
            "policy or service mesh is in the way.",
        )
    return None


def _can_do_without(observed: Observation, role: Role) -> bool:
    """Whether the role may run on fewer pods than it has, and enough of them have no problem."""
    if role.least_replicas == role.pod_count:
        return False
    own = (pod for pod in observed.pods if pod.role == role.role and not pod.terminating)
    return sum(not problem_of(observed, pod) for pod in own) >= role.least_replicas


def _only_cpu_pods_are_missing(observed: Observation) -> bool:
    spec = observed.group.spec
    made = sum(not (pod.is_cpu_pod or pod.terminating) for pod in observed.pods)
    return bool(spec.cpu_pods) and made >= 1 + sum(role.pod_count for role in spec.workers)


def _head_first(pods: Iterable[ObservedPod]) -> list[ObservedPod]:
    return sorted(pods, key=lambda pod: (pod.role is not None, pod.is_cpu_pod, pod.name))


def _has_begun(pod: ObservedPod) -> bool:
    return pod.terminating or any(container.running for container in pod.containers)


def _cannot_find_head(observed: Observation, pod: ObservedPod) -> bool:
    head, searching_since = observed.head, pod.container(names.WAIT_CONTAINER).running_since
    if head is None or head.ready_since is None or searching_since is None:
        return False
    return observed.now - max(head.ready_since, searching_since) > HEAD_SEARCH_SECONDS


def _activity(observed: Observation, pod: ObservedPod) -> str | None:
    """Return what a pod is busy with, or None if it is up."""
    if pod.terminating:
        return "it is terminating, and is replaced once its containers have stopped."
    if not pod.node:
        return "it has not been scheduled."
    if pod.container(names.WAIT_CONTAINER).running:
        return f"it is looking for the head at {names.head_service(observed.group)}."
    if event := observed.pod_events.get(pod.name):
        return event.message
    if not _has_begun(pod):
        return "its containers are being created."
    if busy := next((container for container in pod.containers if container.unready), None):
        return f"its container {busy.name} is not ready yet."
    return None


def _container_problem(container: ObservedContainer) -> Cause | None:
    waiting, crash = container.waiting, container.crash
    if waiting and waiting.reason not in _STARTING:
        reason = "ImagePullFailed" if waiting.reason in _PULL_ERRORS else waiting.reason
        return Cause(reason, f"{waiting.reason}: {waiting.message}")
    if crash is None or container.running:
        return None
    if failed_check := _IMAGE_CHECK_FAILURE.search(crash.message):
        return Cause(failed_check[1], failed_check[2])
    log_tail = " ".join(crash.message.strip().splitlines()[-3:])
    reason = "ContainerCannotStart" if cannot_start(crash) else "ContainerCrashed"
    return Cause(reason, f"it {crashes.describe(crash, container)}. {log_tail}".strip())
