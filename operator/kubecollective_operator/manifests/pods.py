"""The pod templates of a group's head and of its roles."""

from __future__ import annotations

from typing import Any

from kubecollective.api import ROLE_LABEL, CollectiveGroup, Role
from kubecollective_operator.manifests.merge import merge
from kubecollective_operator.model import names
from kubecollective_operator.model.settings import Settings
from kubecollective_worker.contracts.protocol import HEALTH_PATH, PORT

GCS_PORT = 6379
RAYLET_PORT = 6380
GPU_PRODUCT_LABEL = "nvidia.com/gpu.product"

_RUNTIME = "/kubecollective"
_RUN_DIR = "/tmp/ray/kubecollective"
_GRACE_PERIOD = "terminationGracePeriodSeconds"
#: For the SIGTERM to get from the kubelet to the ranks, and for their last output to be logged.
_STOP_MARGIN_SECONDS = 5
_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_NON_ROOT = {"runAsNonRoot": True, "runAsUser": 1000}
_RAY_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would hold a stopping pod for 30 s. The runtime has stopped the ranks by then.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    # Ray would choose a rank to kill. The kernel's OOM kill can be reported in the status.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray would run the ranks, and the agent that sends the heartbeats, at a low priority.
    "RAY_worker_niceness": "0",
    # Ray would print its own stack over the last output of a rank that crashes.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Every rank sees all of its pod's GPUs.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    # Ray would keep an idle Python process for each CPU of the node.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
#: CUDA images request all GPUs, and would get them in a container that has no GPU limit.
_NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}


def head_template(group: CollectiveGroup, settings: Settings, secret: str) -> dict[str, Any]:
    head = group.spec.head
    template_images = (
        container["image"]
        for container in head.template.get("spec", {}).get("containers", [])
        if container["name"] == names.HEAD_CONTAINER and container.get("image")
    )
    image = next(template_images, group.spec.image or settings.worker_image)
    ray = _container(group, names.HEAD_CONTAINER, "head", image, secret, _NO_GPUS)
    ray |= _probes(GCS_PORT) | {"resources": head.resources}
    address = {"RAY_ADDRESS": f"127.0.0.1:{GCS_PORT}", **_NO_GPUS}
    coordinator = _container(
        group, names.COORDINATOR_CONTAINER, "coordinator", image, secret, address
    )
    coordinator["ports"] = [{"name": "coordinator", "containerPort": PORT}]
    # This tells a coordinator that hangs from one that only the operator cannot reach.
    coordinator["readinessProbe"] = {
        "httpGet": {"path": HEALTH_PATH, "port": PORT},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": 6,
    }
    spec = {
        "containers": [ray, coordinator],
        "nodeSelector": head.node_selector,
        # A Ray driver looks for its raylet in the process list.
        "shareProcessNamespace": True,
    }
    # Ray dies with its head, so the head must outlive every rank that is saving its work.
    template = _template(group, settings, spec, head.template, {})
    return _with_time_to_stop(template, group.spec.longest_stop_seconds)


def worker_template(
    group: CollectiveGroup, role: Role, settings: Settings, secret: str
) -> dict[str, Any]:
    image = group.spec.image or (settings.gpu_worker_image if role.gpu else settings.worker_image)
    gpus = {"KUBECOLLECTIVE_GPUS": str(role.gpu_count)} if role.gpu else _NO_GPUS
    worker = _container(group, names.WORKER_CONTAINER, "worker", image, secret, gpus)
    worker = merge(worker, {"env": group.spec.env, "resources": role.resources})
    worker = merge(worker, {"env": role.env})
    spec: dict[str, Any] = {
        "containers": [worker | _probes(RAYLET_PORT)],
        "nodeSelector": role.node_selector,
        "tolerations": role.tolerations,
    }
    required: dict[str, Any] = {"metadata": {"labels": {ROLE_LABEL: role.role}}}
    if gpu := role.gpu:
        amount = {gpu.resource_name: str(gpu.count)}
        resources = {"limits": amount, "requests": amount}
        required["spec"] = {
            "containers": [{"name": names.WORKER_CONTAINER, "resources": resources}],
            "nodeSelector": {GPU_PRODUCT_LABEL: gpu.product} if gpu.product else {},
            "tolerations": [
                {"key": gpu.resource_name, "operator": "Exists", "effect": "NoSchedule"}
            ],
        }
    template = _template(group, settings, spec, role.template, required)
    return _with_time_to_stop(template, group.spec.timeouts.stop_seconds if role.command else None)


def release_patch() -> list[Any]:
    """Return a JSON patch after which neither KubeRay nor the operator counts a pod.

    KubeRay waits until a pod that it has deleted leaves its cache, which selects by node type.
    """
    labels = {names.RELEASED_LABEL: "true", "ray.io/cluster": "", "ray.io/node-type": ""}
    return [
        {"op": "add", "path": f"/metadata/labels/{key.replace('/', '~1')}", "value": value}
        for key, value in labels.items()
    ]


def _with_time_to_stop(template: dict[str, Any], stop_seconds: int | None) -> dict[str, Any]:
    """Lengthen the pod's grace period, if the kubelet would kill it within a job's stop time."""
    if not stop_seconds:
        return template
    grace, needed = template["spec"][_GRACE_PERIOD], stop_seconds + _STOP_MARGIN_SECONDS
    long_enough = isinstance(grace, int) and grace >= needed
    return template if long_enough else merge(template, {"spec": {_GRACE_PERIOD: needed}})


def _template(
    group: CollectiveGroup,
    settings: Settings,
    spec: dict[str, Any],
    user_template: dict[str, Any],
    required: dict[str, Any],
) -> dict[str, Any]:
    """Merge the defaults, then the user's template, then the settings that are required."""
    defaults = {
        "automountServiceAccountToken": bool(
            user_template.get("spec", {}).get("serviceAccountName")
        ),
        "enableServiceLinks": False,
        _GRACE_PERIOD: group.spec.timeouts.teardown_seconds,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "initContainers": [_inject_container(settings)],
        "volumes": [
            {"name": "kubecollective", "emptyDir": {}},
            {"name": "kubecollective-ray", "emptyDir": {}},
            # With no size limit, this can take as much as the pod's memory limit allows.
            {"name": "shared-mem", "emptyDir": {"medium": "Memory"}},
        ],
    }
    metadata = {
        "labels": names.labels(group),
        "annotations": {"ray.io/overwrite-container-cmd": "true"},
    }
    template = merge(merge({"spec": defaults | spec}, user_template), {"metadata": metadata})
    template = merge(template, required)
    # Only the default worker images are known to work as a non-root user.
    default_images = (settings.worker_image, settings.gpu_worker_image)
    if "runAsUser" not in template["spec"]["securityContext"]:
        template["spec"]["containers"] = [
            merge({"securityContext": _NON_ROOT}, container)
            if container["image"] in default_images
            and "runAsUser" not in container.get("securityContext", {})
            else container
            for container in template["spec"]["containers"]
        ]
    return template


def _inject_container(settings: Settings) -> dict[str, Any]:
    return {
        "name": "inject-runtime",
        "image": settings.runtime_image,
        "imagePullPolicy": settings.runtime_pull_policy,
        "command": ["python", "-m", "kubecollective_operator.inject", _RUNTIME],
        "volumeMounts": [{"name": "kubecollective", "mountPath": _RUNTIME}],
        # Equal requests and limits leave a Guaranteed pod Guaranteed.
        "resources": {kind: {"cpu": "200m", "memory": "128Mi"} for kind in ("requests", "limits")},
        "securityContext": _UNPRIVILEGED | _NON_ROOT,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _container(
    group: CollectiveGroup, name: str, kind: str, image: str, secret: str, extra_env: dict[str, str]
) -> dict[str, Any]:
    metadata, service = group.metadata, names.head_service(group)
    values = {
        "KUBECOLLECTIVE_GROUP": metadata.name,
        "KUBECOLLECTIVE_NAMESPACE": metadata.namespace,
        "KUBECOLLECTIVE_COORDINATOR": f"{service if kind == 'worker' else '127.0.0.1'}:{PORT}",
        "KUBECOLLECTIVE_RUN_DIR": _RUN_DIR,
        **_RAY_SETTINGS,
        **extra_env,
    }
    references = {
        "KUBECOLLECTIVE_POD_UID": {"fieldRef": {"fieldPath": "metadata.uid"}},
        "RAY_AUTH_TOKEN": {"secretKeyRef": {"name": secret, "key": "token"}},
    }
    return {
        "name": name,
        "image": image,
        "command": ["python3", f"{_RUNTIME}/kubecollective_worker/pod/entry.py", kind],
        "env": [{"name": key, "value": value} for key, value in values.items()]
        + [{"name": key, "valueFrom": source} for key, source in references.items()],
        "volumeMounts": [
            {"name": "kubecollective", "mountPath": _RUNTIME, "readOnly": True},
            {"name": "kubecollective-ray", "mountPath": "/tmp/ray"},
            {"name": "shared-mem", "mountPath": "/dev/shm"},
        ],
        "securityContext": _UNPRIVILEGED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _probes(port: int) -> dict[str, Any]:
    """Return TCP probes, so that KubeRay does not add its own.

    KubeRay's start late and need the dashboard. The liveness probe is set so that it almost never
    fails, because the container exits by itself when Ray does.
    """
    connect = {"tcpSocket": {"port": port}}
    return {
        "readinessProbe": {**connect, "periodSeconds": 2, "failureThreshold": 10},
        "livenessProbe": {**connect, "periodSeconds": 60, "failureThreshold": 60},
    }
