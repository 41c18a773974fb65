"""`Observation`, the only input of a plan: one group, its children and its coordinator's report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kubecollective.api import ROLE_LABEL, CollectiveGroup
from kubecollective_operator.model import names
from kubecollective_operator.model.timestamps import seconds
from kubecollective_worker.contracts.protocol import PORT, Report
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.text import plain

Json = dict[str, Any]

_GRACE_PERIOD = "deletionGracePeriodSeconds"
_DISRUPTION_REASONS = {"PreemptionByScheduler": "Preempted", "DeletionByTaintManager": "NodeLost"}


@dataclass(frozen=True)
class Cause:
    """The reason, as one CamelCase word, and the message of a condition or an Event."""

    reason: str
    message: str


@dataclass(frozen=True)
class Crash:
    """How a container last terminated."""

    reason: str
    exit_code: int
    #: The end of its log, or the container runtime's error.
    message: str = ""
    time: float = 0.0
    #: How long it had been running.
    run_seconds: float = 0.0

    @classmethod
    def parse(cls, terminated: Json) -> Crash:
        started, ended = seconds(terminated.get("startedAt")), seconds(terminated.get("finishedAt"))
        return cls(
            terminated.get("reason", "Error"),
            terminated["exitCode"],
            plain(terminated.get("message", "")),
            ended,
            ended - started if started else 0.0,
        )


@dataclass(frozen=True)
class ObservedContainer:
    name: str
    running: bool = False
    waiting: Cause | None = None
    crash: Crash | None = None
    #: The kubelet reports that it does not run, or does not pass its readiness probe.
    unready: bool = False
    running_since: float | None = None
    #: As a Kubernetes quantity. It may come from a LimitRange, and not from the group's spec.
    memory_limit: str = ""

    @classmethod
    def parse(cls, status: Json, init: bool, memory_limit: str = "") -> ObservedContainer:
        state = status.get("state", {})
        terminated = state.get("terminated") or status.get("lastState", {}).get("terminated")
        if init and state.get("terminated", {}).get("exitCode") == 0:
            terminated = None
        waiting = state.get("waiting")
        return cls(
            name=status["name"],
            running="running" in state,
            waiting=waiting and Cause(waiting.get("reason", ""), waiting.get("message", "")),
            crash=terminated and Crash.parse(terminated),
            unready=status.get("ready") is False,
            running_since=seconds(state.get("running", {}).get("startedAt")) or None,
            memory_limit=memory_limit,
        )


@dataclass(frozen=True)
class ObservedPod:
    name: str
    uid: str
    #: None for the head, and empty for a CPU pod.
    role: str | None
    cluster_uid: str
    created: float = 0.0
    node: str = ""
    ip: str = ""
    #: It is being deleted, or has ended for good.
    terminating: bool = False
    #: When its deletion was requested.
    deleted: float | None = None
    has_finalizers: bool = False
    #: Since when its condition Ready has been true, or false.
    ready_since: float | None = None
    unready_since: float | None = None
    unschedulable: Cause | None = None
    containers: tuple[ObservedContainer, ...] = ()
    #: Where its coordinator listens, if it is the head.
    port: int = PORT

    @property
    def is_cpu_pod(self) -> bool:
        return self.role == ""

    def container(self, name: str) -> ObservedContainer:
        return next(
            (found for found in self.containers if found.name == name), ObservedContainer(name)
        )

    @classmethod
    def parse(cls, pod: Json) -> ObservedPod | None:
        """Parse a pod. Returns None for one that has our labels, but is in no RayCluster."""
        metadata, status = pod["metadata"], pod.get("status", {})
        owners = [o for o in metadata.get("ownerReferences", []) if o["kind"] == "RayCluster"]
        if not owners or names.RELEASED_LABEL in metadata["labels"]:
            return None
        is_head = metadata["labels"].get("ray.io/node-type") == "head"
        # A pod's `deletionTimestamp` is the end of its grace period.
        deadline, grace = metadata.get("deletionTimestamp"), metadata.get(_GRACE_PERIOD, 0)
        memory_limits = {
            container["name"]: container.get("resources", {}).get("limits", {}).get("memory", "")
            for kind in ("initContainers", "containers")
            for container in pod["spec"].get(kind, [])
        }
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=None if is_head else metadata["labels"].get(ROLE_LABEL, ""),
            cluster_uid=owners[0]["uid"],
            created=seconds(metadata.get("creationTimestamp")),
            node=pod["spec"].get("nodeName", ""),
            ip=status.get("podIP", ""),
            terminating=bool(deadline) or status.get("phase") in ("Failed", "Succeeded"),
            deleted=seconds(deadline) - grace if deadline else None,
            has_finalizers=bool(metadata.get("finalizers")),
            ready_since=_condition_time(pod, "Ready", "True"),
            unready_since=_condition_time(pod, "Ready", "False"),
            unschedulable=find_condition(pod, "PodScheduled", "False"),
            containers=tuple(
                ObservedContainer.parse(
                    container,
                    init=kind == "initContainerStatuses",
                    memory_limit=memory_limits.get(container["name"], ""),
                )
                for kind in ("initContainerStatuses", "containerStatuses")
                for container in status.get(kind, [])
            ),
        )


@dataclass(frozen=True)
class StorageEviction(Cause):
    """The kubelet evicted a pod for exceeding its own `emptyDir` or ephemeral storage limit."""

    pod: ObservedPod


def find_disruption(pod: Json) -> Cause | None:
    """Return why Kubernetes is evicting or preempting a pod, if it is."""
    if cause := find_condition(pod, "DisruptionTarget", "True"):
        return Cause(_DISRUPTION_REASONS.get(cause.reason, "Evicted"), cause.message)
    status = pod.get("status", {})
    message = status.get("message", "").strip()
    # A node under pressure that refuses a new pod also calls it Evicted, with no condition.
    if status.get("reason") == "Evicted" and not message.startswith("Pod was rejected"):
        evicted = ObservedPod.parse(pod)
        return StorageEviction("Evicted", message, evicted) if evicted else None
    return None


@dataclass(frozen=True)
class PodEvent(Cause):
    """The latest Event of a pod."""

    warning: bool = False


@dataclass(frozen=True)
class ObservedPolicy:
    """The group's NetworkPolicy. `manifests/network.py` says why the Secret owns it."""

    #: The uid of the token's Secret, if that is among its owners.
    secret_uid: str | None = None
    #: Whether it opens ranges of ports, as it does for pods on their nodes' network.
    for_host_network: bool = False

    @classmethod
    def parse(cls, policy: Json, secret: str) -> ObservedPolicy:
        owners = policy["metadata"].get("ownerReferences", [])
        secret_uid = next((o["uid"] for o in owners if o["name"] == secret), None)
        rules = policy.get("spec", {}).get("ingress", [])
        return cls(secret_uid, any("endPort" in p for rule in rules for p in rule.get("ports", [])))


@dataclass(frozen=True)
class ObservedCluster:
    name: str
    uid: str
    owner_uid: str
    spec_hash: str = ""
    secret: str = ""
    created: float = 0.0
    deleting: bool = False
    #: Why KubeRay cannot create its pods.
    creation_error: Cause | None = None
    #: The pods of each role, with the spares, in the order of `workerGroupSpecs`.
    replicas: Mapping[str, int] = field(default_factory=dict)
    #: The roles whose pods tell Ray of no GPU.
    roles_without_gpus: frozenset[str] = frozenset()
    #: The Kueue queue that it is in, if any.
    queue: str = ""
    #: Only a queue suspends a RayCluster: it is waiting for admission, or was preempted.
    suspended: bool = False
    can_choose_members: bool = True
    #: The nodes that its new worker pods stay off.
    avoided_nodes: tuple[str, ...] = ()

    @classmethod
    def parse(cls, cluster: Json) -> ObservedCluster:
        metadata, spec = cluster["metadata"], cluster.get("spec", {})
        annotations = metadata.get("annotations", {})
        owners = [owner for owner in metadata.get("ownerReferences", []) if owner.get("controller")]
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner_uid=owners[0]["uid"] if owners else "",
            spec_hash=annotations.get(names.SPEC_HASH_ANNOTATION, ""),
            secret=annotations.get(names.SECRET_ANNOTATION, ""),
            created=seconds(metadata.get("creationTimestamp")),
            deleting="deletionTimestamp" in metadata,
            creation_error=find_condition(cluster, "ReplicaFailure", "True"),
            replicas={
                g["groupName"]: g.get("replicas", 0) for g in spec.get("workerGroupSpecs", [])
            },
            roles_without_gpus=frozenset(
                g["groupName"]
                for g in spec.get("workerGroupSpecs", [])
                if g.get("rayStartParams", {}).get("num-gpus") == "0"
            ),
            queue=metadata.get("labels", {}).get(names.QUEUE_LABEL, ""),
            suspended=bool(spec.get("suspend")),
            can_choose_members=names.MEMBERSHIP_ANNOTATION in annotations,
            avoided_nodes=tuple(annotations.get(names.AVOIDED_ANNOTATION, "").split()),
        )


@dataclass(frozen=True)
class ObservedNode:
    labels: Mapping[str, str] = field(default_factory=dict)
    ready: bool = True

    @classmethod
    def parse(cls, node: Json) -> ObservedNode:
        ready = find_condition(node, "Ready", "True") is not None
        return cls(node["metadata"].get("labels", {}), ready)


@dataclass(frozen=True)
class ConnectionState:
    """The latest report or error from a coordinator. With neither, it has not answered yet."""

    report: Report | None = None
    error: str = ""
    #: When the current series of errors began.
    error_since: float = 0.0
    #: By epoch, whether an attempt's log was saved or refused.
    logs: Mapping[int, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    now: float
    group: CollectiveGroup
    #: The name that the group's token Secret must have.
    secret: str
    #: The RayCluster that has the group's name, whoever owns it.
    cluster: ObservedCluster | None = None
    pods: tuple[ObservedPod, ...] = ()
    #: Read only while the group is not ready.
    nodes: Mapping[str, ObservedNode] = field(default_factory=dict)
    connection: ConnectionState = ConnectionState()
    has_disruption_budget: bool = False
    #: How many pods that budget keeps, if it is known.
    budget_pods: int | None = None
    network_policy: ObservedPolicy | None = None
    #: Why the API server rejected the creation of one of the group's objects.
    creation_error: Cause | None = None
    #: Kueue's message on why it has not admitted the RayCluster.
    queue_message: str = ""
    #: Why Kubernetes evicted or preempted pods, by pod name. It may outlast the pods.
    disruptions: Mapping[str, Cause] = field(default_factory=dict)
    #: By pod name. Read only for the pod that a group is waiting for.
    pod_events: Mapping[str, PodEvent] = field(default_factory=dict)

    @property
    def head(self) -> ObservedPod | None:
        return live_head(self.pods)

    def on_dead_node(self, pod: ObservedPod) -> bool:
        return not self.nodes.get(pod.node, ObservedNode()).ready


def as_running(group: CollectiveGroup, cluster: ObservedCluster | None) -> CollectiveGroup:
    """Return the group as its present pods run it.

    The first release did not count the GPUs in a template. The pods that it made keep their ranks.
    """
    with_gpus = {role.role for role in group.spec.workers if role.gpu_count}
    if cluster is None or not with_gpus & cluster.roles_without_gpus:
        return group
    return group.model_copy(update={"spec": group.spec.with_gpu_field_only()})


def live_head(pods: tuple[ObservedPod, ...]) -> ObservedPod | None:
    return next((pod for pod in pods if pod.role is None and not pod.terminating), None)


def coordinator_address(head: ObservedPod) -> str:
    return str(Address(head.ip, head.port))


def find_condition(resource: Json, kind: str, status: str) -> Cause | None:
    """Return the reason and message of an object's condition, if it has that status."""
    found = _condition(resource, kind, status)
    return Cause(found.get("reason", kind), found.get("message", "")) if found else None


def _condition_time(resource: Json, kind: str, status: str) -> float | None:
    found = _condition(resource, kind, status)
    return seconds(found.get("lastTransitionTime")) if found else None


def _condition(resource: Json, kind: str, status: str) -> Json | None:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)
