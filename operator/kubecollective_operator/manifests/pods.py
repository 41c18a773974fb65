"""The pod templates of a group's head, of its roles and of its CPU pods."""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective.api import ROLE_LABEL, CollectiveGroup, CpuPods, Role
from kubecollective_operator.manifests import gpus, security, sizing, submitted_code
from kubecollective_operator.manifests.merge import merge
from kubecollective_operator.model import names
from kubecollective_operator.model.namespace import NamespaceRules, service_account
from kubecollective_operator.model.observation import Json
from kubecollective_operator.model.settings import Settings
from kubecollective_worker.contracts.protocol import HEALTH_PATH, PORT, SAVED_BASH_ENV

GCS_PORT = 6379
RAYLET_PORT = 6380
POD_IP_VARIABLE = "KUBECOLLECTIVE_POD_IP"

_RUNTIME = "/kubecollective"
_RUN_DIR = "/tmp/ray/kubecollective"
_GRACE_PERIOD = "terminationGracePeriodSeconds"
#: For the SIGTERM to get from the kubelet to the ranks, and for their last output to be logged.
_STOP_MARGIN_SECONDS = 5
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
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    # Ray's sockets must be in the volume that the pod's containers share, whatever TMPDIR says.
    "RAY_TMPDIR": "/tmp",
    # Ray would keep an idle Python process for each CPU of the node.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
#: A CPU pod keeps Ray's defaults for these: a task yields the CPU, and is retried if memory is low.
_NOT_FOR_TASKS = ("RAY_memory_monitor_refresh_ms", "RAY_worker_niceness")
#: In a call, Ray Data would print its progress as JSON, for a driver that never reads it.
_FOR_RAY_DATA = {"RAY_TQDM": "0"}
#: A head asks for little, so its node looks idle to an autoscaler. Losing it restarts the job.
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
#: A mesh's proxy would cut off the init container that waits for the head, and carry every
#: collective. By the kind of metadata, what keeps each mesh from adding one.
_NO_MESH = {
    "labels": {"sidecar.istio.io/inject": "false", "kuma.io/sidecar-injection": "disabled"},
    "annotations": {
        "linkerd.io/inject": "disabled",
        "consul.hashicorp.com/connect-inject": "false",
    },
}


@dataclass(frozen=True)
class PodTemplates:
    group: CollectiveGroup
    settings: Settings
    #: The name of the token's Secret.
    secret: str
    rules: NamespaceRules

    def head(self) -> Json:
        spec, head = self.group.spec, self.group.spec.head
        template_images = (
            container["image"]
            for container in head.template.get("spec", {}).get("containers", [])
            if container["name"] == names.HEAD_CONTAINER and container.get("image")
        )
        image = next(template_images, spec.image or self.settings.worker_image)
        ray = self._container(names.HEAD_CONTAINER, "head", image, gpus.HIDDEN)
        ray |= _probes(GCS_PORT) | {"resources": head.resources}
        address = {"RAY_ADDRESS": f"127.0.0.1:{GCS_PORT}", **gpus.HIDDEN}
        coordinator = self._container(names.COORDINATOR_CONTAINER, "coordinator", image, address)
        coordinator["ports"] = [{"name": "coordinator", "containerPort": PORT}]
        # This tells a coordinator that hangs from one that only the operator cannot reach.
        coordinator["readinessProbe"] = {
            "httpGet": {"path": HEALTH_PATH, "port": PORT},
            "periodSeconds": 5,
            "timeoutSeconds": 5,
            "failureThreshold": 6,
        }
        own = {
            "metadata": {"annotations": _DO_NOT_EVICT if spec.is_job else {}},
            "spec": {
                "containers": [ray, coordinator],
                "nodeSelector": head.node_selector,
                # A Ray driver looks for its raylet in the process list.
                "shareProcessNamespace": True,
            },
        }
        template = sizing.size_head(self._template(own, head.template, {}), spec, self.rules)
        # Ray dies with its head, so the head must outlive every rank that is saving its work.
        return _with_time_to_stop(template, spec.longest_stop_seconds)

    def worker(self, role: Role) -> Json:
        spec, settings = self.group.spec, self.settings
        default_image = settings.gpu_worker_image if gpus.uses_any(role) else settings.worker_image
        env = gpus.variables(role) | (_FOR_RAY_DATA if spec.cpu_pods else {})
        worker = self._container(names.WORKER_CONTAINER, "worker", spec.image or default_image, env)
        required = {"metadata": {"labels": {ROLE_LABEL: role.role}}, "spec": gpus.pod_spec(role)}
        template = self._ray_worker(worker, role, role.env_from, required)
        if snapshots := spec.recovery.snapshots:
            template = sizing.with_more_memory(template, snapshots.memory_bytes, self.rules)
        return _with_time_to_stop(template, spec.timeouts.stop_seconds if role.command else None)

    def cpu_pod(self, cpu_pods: CpuPods) -> Json:
        image = self.group.spec.image or self.settings.worker_image
        worker = self._container(names.WORKER_CONTAINER, "cpu", image, gpus.HIDDEN)
        worker["env"] = [each for each in worker["env"] if each["name"] not in _NOT_FOR_TASKS]
        return self._ray_worker(worker, cpu_pods, [], {})

    def _ray_worker(
        self, worker: Json, part: Role | CpuPods, env_from: list[Json], required: Json
    ) -> Json:
        """Return the template of a pod that joins the head, around its `worker` container."""
        spec = self.group.spec
        worker = merge(worker, {"env": spec.env, "resources": part.resources})
        worker = merge(worker, {"env": part.env}) | _probes(RAYLET_PORT)
        if sources := [*spec.env_from, *env_from]:
            worker["envFrom"] = sources
        if on_host_network(part.template):
            # The scheduler then keeps two such pods off one node, where their ports would clash.
            worker["ports"] = [{"name": "raylet", "containerPort": RAYLET_PORT}]
        own = {
            "spec": {
                "containers": [worker],
                "nodeSelector": part.node_selector,
                "tolerations": part.tolerations,
            }
        }
        required = merge(required, submitted_code.template(spec.code))
        return self._template(own, part.template, required)

    def _template(self, own: Json, users: Json, required: Json) -> Json:
        """Merge the defaults, then the user's template, then the settings that are required."""
        metadata = {
            "labels": names.labels(self.group),
            "annotations": {"ray.io/overwrite-container-cmd": "true"},
        }
        template = self._defaults(users)
        for layer in (own, users, {"metadata": metadata}, required):
            template = merge(template, layer)
        pod = security.secure(template["spec"], self.settings)
        ray, *others = pod["containers"]
        pod["containers"] = [_with_bash_env_renamed(ray), *others]
        if secrets := self._pull_secrets(pod):
            pod["imagePullSecrets"] = secrets
        return template | {"spec": pod}

    def _defaults(self, users: Json) -> Json:
        spec = {
            "automountServiceAccountToken": bool(users.get("spec", {}).get("serviceAccountName")),
            "enableServiceLinks": False,
            _GRACE_PERIOD: self.group.spec.timeouts.teardown_seconds,
            "initContainers": [self._inject_container()],
            "volumes": [
                {"name": "kubecollective", "emptyDir": {}},
                {"name": "kubecollective-ray", "emptyDir": {}},
                # With no size limit, this can take as much as the pod's memory limit allows.
                {"name": "shared-mem", "emptyDir": {"medium": "Memory"}},
            ],
        }
        if secrets := self.group.spec.image_pull_secrets:
            spec["imagePullSecrets"] = secrets
        if on_host_network(users):  # It would use its node's resolver, which knows no Service.
            spec["dnsPolicy"] = "ClusterFirstWithHostNet"
        # Some meshes read the same key as a label and as an annotation.
        chosen = {key for kind in _NO_MESH for key in users.get("metadata", {}).get(kind, {})}
        metadata = {
            kind: {key: value for key, value in entries.items() if key not in chosen}
            for kind, entries in _NO_MESH.items()
        }
        return {"metadata": metadata, "spec": spec}

    def _pull_secrets(self, pod: Json) -> list[Json]:
        """Add the chart's. A pod that names any loses its service account's, so add those too."""
        given = pod.get("imagePullSecrets", [])
        charts = [{"name": name} for name in self.settings.image_pull_secrets.split(",") if name]
        if charts and not given:
            given = self.rules.pull_secrets.get(service_account(pod), [])
        return [*given, *(secret for secret in charts if secret not in given)]

    def _inject_container(self) -> Json:
        return {
            "name": names.INJECT_CONTAINER,
            "image": self.settings.runtime_image,
            "imagePullPolicy": self.settings.runtime_pull_policy,
            "command": ["python", "-m", "kubecollective_operator.inject", _RUNTIME],
            "volumeMounts": [{"name": "kubecollective", "mountPath": _RUNTIME}],
            "resources": sizing.of_inject(self.rules),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    def _container(self, name: str, kind: str, image: str, extra_env: dict[str, str]) -> Json:
        metadata, service = self.group.metadata, names.head_service(self.group)
        host = service if name == names.WORKER_CONTAINER else "127.0.0.1"
        values = {
            "KUBECOLLECTIVE_GROUP": metadata.name,
            "KUBECOLLECTIVE_NAMESPACE": metadata.namespace,
            "KUBECOLLECTIVE_COORDINATOR": f"{host}:{PORT}",
            "KUBECOLLECTIVE_RUN_DIR": _RUN_DIR,
            **_RAY_SETTINGS,
            **extra_env,
        }
        references = {
            "KUBECOLLECTIVE_POD_UID": {"fieldRef": {"fieldPath": "metadata.uid"}},
            POD_IP_VARIABLE: {"fieldRef": {"fieldPath": "status.podIP"}},
            "RAY_AUTH_TOKEN": {"secretKeyRef": {"name": self.secret, "key": "token"}},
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
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }


def on_host_network(template: Json) -> bool:
    return bool(template.get("spec", {}).get("hostNetwork"))


def release_patch() -> list[Json]:
    """Return a JSON patch after which neither KubeRay nor the operator counts a pod.

    KubeRay waits until a pod that it has deleted leaves its cache, which selects by node type.
    """
    labels = {names.RELEASED_LABEL: "true", "ray.io/cluster": "", "ray.io/node-type": ""}
    return [
        {"op": "add", "path": f"/metadata/labels/{key.replace('/', '~1')}", "value": value}
        for key, value in labels.items()
    ]


def _with_time_to_stop(template: Json, stop_seconds: int | None) -> Json:
    """Lengthen the pod's grace period, if the kubelet would kill it within a job's stop time."""
    if not stop_seconds:
        return template
    grace, needed = template["spec"][_GRACE_PERIOD], stop_seconds + _STOP_MARGIN_SECONDS
    long_enough = isinstance(grace, int) and grace >= needed
    return template if long_enough else merge(template, {"spec": {_GRACE_PERIOD: needed}})


def _with_bash_env_renamed(container: Json) -> Json:
    """KubeRay copies these variables to an init container, whose bash would run this one's file."""
    env = [
        variable | {"name": SAVED_BASH_ENV} if variable["name"] == "BASH_ENV" else variable
        for variable in container["env"]
    ]
    return container | {"env": env}


def _probes(port: int) -> Json:
    """Return TCP probes, so that KubeRay does not add its own.

    KubeRay's start late and need the dashboard. The liveness probe is set so that it almost never
    fails, because the container exits by itself when Ray does.
    """
    connect = {"tcpSocket": {"port": port}}
    return {
        "readinessProbe": {**connect, "periodSeconds": 2, "failureThreshold": 10},
        "livenessProbe": {**connect, "periodSeconds": 60, "failureThreshold": 60},
    }
