"""Finds why a group's pods are not running, with the scheduler's, kubelet's or KubeRay's
message."""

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

#: KubeRay creates the pods of a new RayCluster well within this time.
_KUBERAY_TIMEOUT_SECONDS = 15
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", "")
_IMAGE_CHECK_FAILURE = re.compile(r"^(NoRay|NoTorch|NoBash|OldPython|OldRay): (.*)$", re.MULTILINE)
_GENERATED_SUFFIX = re.compile(r'(pods "[-a-z0-9]+-)[a-z0-9]{5}"')


def diagnose(observed: Observation) -> Cause | None:
    """Return the first problem found. The head is checked first, because workers wait for it."""
    pods = sorted(observed.pods, key=lambda pod: (pod.role is not None, pod.name))
    for pod in pods:
        if not pod.terminating and (cause := _pod_problem(observed, pod)):
            return cause
    cluster = observed.cluster
    if cluster and cluster.creation_error:
        # Drop the random suffix of the pod's name, or each attempt would change the status.
        message = _GENERATED_SUFFIX.sub(r'\1"', cluster.creation_error.message)
        return Cause("QuotaExceeded" if "quota" in message else "PodsRefused", message)
    if cluster and not pods and observed.now - cluster.created > _KUBERAY_TIMEOUT_SECONDS:
        return Cause(
            "KubeRayMissing",
            f"KubeRay has made no pods for the RayCluster {cluster.name}. Check that its operator "
            "runs and watches this namespace, and look at the RayCluster's Events.",
        )
    return None


def cannot_start(crash: Crash) -> bool:
    """Whether the image caused the crash, so that a new pod would fail in the same way."""
    return crash.exit_code == os.EX_CONFIG or crash.reason in ("StartError", "ContainerCannotRun")


def describe_crash(crash: Crash) -> str:
    return f"ended with {crash.exit_code} ({crash.reason})"


def _pod_problem(observed: Observation, pod: ObservedPod) -> Cause | None:
    if pod.unschedulable:
        return Cause(pod.unschedulable.reason, f"Pod {pod.name}: {pod.unschedulable.message}")
    if observed.on_dead_node(pod):
        return Cause("NodeLost", f"Pod {pod.name}: its node {pod.node} is not ready.")
    for container in pod.containers:
        if cause := _container_problem(container):
            where = f"Pod {pod.name}, container {container.name}"
            return Cause(cause.reason, f"{where}: {cause.message}")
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
    return Cause(reason, f"it {describe_crash(crash)}. {log_tail}".strip())
