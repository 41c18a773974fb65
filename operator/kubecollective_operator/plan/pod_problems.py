"""Why a group's pods are not up, in the words of whatever stops them."""

from __future__ import annotations

import os
import re

from kubecollective_operator.model.observation import (
    Cause,
    Crash,
    Observation,
    ObservedContainer,
    ObservedPod,
)

WAITING_FOR_PODS = Cause("WaitingForPods", "Waiting for the pods to run and join Ray.")

#: KubeRay makes the pods of a new cluster well within this time.
_KUBERAY_SECONDS = 15
_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", "")
_REFUSED = re.compile(r"^(NoRay|NoTorch|NoBash|OldPython|OldRay): (.*)$", re.MULTILINE)
_GENERATED_SUFFIX = re.compile(r'(pods "[-a-z0-9]+-)[a-z0-9]{5}"')


def diagnose(seen: Observation) -> Cause | None:
    """The head comes first, because the workers wait for it."""
    pods = sorted(seen.pods, key=lambda pod: (pod.role is not None, pod.name))
    for pod in pods:
        if not pod.leaving and (cause := _pod_trouble(seen, pod)):
            return cause
    cluster = seen.cluster
    if cluster and cluster.refusal:
        # Each attempt names a new pod, which would change the status each time.
        message = _GENERATED_SUFFIX.sub(r'\1"', cluster.refusal.message)
        return Cause("QuotaExceeded" if "quota" in message else "PodsRefused", message)
    if cluster and not pods and seen.now - cluster.created > _KUBERAY_SECONDS:
        return Cause(
            "KubeRayMissing",
            f"KubeRay has made no pods for the RayCluster {cluster.name}. Check that its operator "
            "runs and watches this namespace, and look at the RayCluster's Events.",
        )
    return None


def cannot_start(crash: Crash) -> bool:
    """Whether the image is at fault, so that a new pod would do no better."""
    return crash.exit_code == os.EX_CONFIG or crash.reason in ("StartError", "ContainerCannotRun")


def describe(crash: Crash) -> str:
    return f"ended with {crash.exit_code} ({crash.reason})"


def _pod_trouble(seen: Observation, pod: ObservedPod) -> Cause | None:
    if pod.unschedulable:
        return Cause(pod.unschedulable.reason, f"Pod {pod.name}: {pod.unschedulable.message}")
    if seen.on_dead_node(pod):
        return Cause("NodeLost", f"Pod {pod.name}: its node {pod.node} is not ready.")
    for container in pod.containers:
        if cause := _container_trouble(container):
            where = f"Pod {pod.name}, container {container.name}"
            return Cause(cause.reason, f"{where}: {cause.message}")
    return None


def _container_trouble(container: ObservedContainer) -> Cause | None:
    waiting, crash = container.waiting, container.crash
    if waiting and waiting.reason not in _STARTING:
        reason = "ImagePullFailed" if waiting.reason in _PULLING else waiting.reason
        return Cause(reason, f"{waiting.reason}: {waiting.message}")
    if crash is None or container.running:
        return None
    if refused := _REFUSED.search(crash.message):
        return Cause(refused[1], refused[2])
    last_words = " ".join(crash.message.strip().splitlines()[-3:])
    reason = "ContainerCannotStart" if cannot_start(crash) else "ContainerCrashed"
    return Cause(reason, f"it {describe(crash)}. {last_words}".strip())
