"""The baselines: KubeRay and Ray Train, with a head and two workers."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.output import PROGRAMS, printed_times
from bench.step_log import MOUNT, SCRIPT, StepLog
from hack.cluster import Cluster
from hack.groups import on_each_node
from kubecollective_operator.manifests.pods import GCS_PORT, RAYLET_PORT

#: With these Ray gives a silent node up within seconds. Ray Train first tries to start again at its
#: old size, and the last one ends that wait.
_TUNED = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "5",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
}


def _cluster_spec(cluster: Cluster) -> dict[str, Any]:
    # Ray does not start without a token. All else is left at its default.
    env = [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "value": "t"}]
    container = {"name": "ray", "image": cluster.images.worker, "env": env}
    template = {"spec": {"containers": [container], "terminationGracePeriodSeconds": 1}}
    sizes = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), 2)
    return {
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": template},
        "workerGroupSpecs": [{"groupName": "worker", "template": template, **sizes}],
    }


def _with_tuned_probes(spec: dict[str, Any]) -> dict[str, Any]:
    """Probe the same ports as a group does, each second and with no initial delay."""

    def tuned(group: dict[str, Any], option: str, port: int) -> dict[str, Any]:
        pod, connect = group["template"]["spec"], {"tcpSocket": {"port": port}}
        probes = {
            "readinessProbe": connect | {"periodSeconds": 1},
            "livenessProbe": connect | {"periodSeconds": 60, "failureThreshold": 60},
        }
        return group | {
            "rayStartParams": group.get("rayStartParams", {}) | {option: str(port)},
            "template": {"spec": pod | {"containers": [pod["containers"][0] | probes]}},
        }

    (workers,) = spec["workerGroupSpecs"]
    return {
        "headGroupSpec": tuned(spec["headGroupSpec"], "port", GCS_PORT),
        "workerGroupSpecs": [tuned(workers, "node-manager-port", RAYLET_PORT)],
    }


@contextmanager
def _created(cluster: Cluster, kind: str, spec: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Apply the object in a new namespace. Yields kubectl's `-n` option, and the time of apply."""
    body = {"apiVersion": "ray.io/v1", "kind": kind, "metadata": {"name": "base"}, "spec": spec}
    with cluster.namespace("bench") as namespace:
        in_namespace, start = f"-n={namespace}", time.time()
        cluster.kubectl("apply", in_namespace, "-f=-", input=json.dumps(body))
        try:
            yield in_namespace, start
        finally:
            cluster.kubectl("delete", in_namespace, kind, "base")


def _wait(cluster: Cluster, in_namespace: str, kind: str, field: str, value: str) -> None:
    condition = f"--for=jsonpath={{.status.{field}}}={value}"
    cluster.kubectl("wait", in_namespace, f"{kind}/base", condition, "--timeout=300s")


def ray_cluster_seconds(cluster: Cluster, *, tuned_probes: bool = False) -> float:
    """Seconds from apply until a RayCluster says that it is ready."""
    spec = _with_tuned_probes(_cluster_spec(cluster)) if tuned_probes else _cluster_spec(cluster)
    with _created(cluster, "RayCluster", spec) as (in_namespace, start):
        _wait(cluster, in_namespace, "raycluster", "state", "ready")
        return time.time() - start


def ray_job_seconds(cluster: Cluster) -> float:
    """Seconds from apply until a RayJob with Ray Train completes its first all-reduce."""
    inner = _cluster_spec(cluster)
    head = inner["headGroupSpec"]["template"]["spec"]
    program = {"PROGRAM": (PROGRAMS / "with_ray_train.py").read_text()}
    spec = {
        "entrypoint": "python -c \"import os; exec(os.getenv('PROGRAM'))\"",
        "runtimeEnvYAML": json.dumps({"env_vars": program}),
        "rayClusterSpec": inner,
        "submitterPodTemplate": {"spec": head | {"restartPolicy": "Never"}},
    }
    with _created(cluster, "RayJob", spec) as (in_namespace, start):
        cluster.kubectl("wait", in_namespace, "job/base", "--for=create", "--timeout=300s")
        cluster.kubectl(
            "wait", in_namespace, "job/base", "--for=condition=Complete", "--timeout=300s"
        )
        return (
            printed_times("reduced", cluster.kubectl("logs", in_namespace, "job/base"))[0] - start
        )


def ray_train_output(cluster: Cluster, kills: int) -> str:
    """Run Ray Train on a cluster that is already up, and kill a rank `kills` times."""
    with _created(cluster, "RayCluster", _cluster_spec(cluster)) as (in_namespace, _):
        _wait(cluster, in_namespace, "raycluster", "state", "ready")
        head = cluster.kubectl(
            "get", "pods", in_namespace, "-l=ray.io/node-type=head", "-o=name"
        ).strip()
        program = (PROGRAMS / "with_ray_train.py").read_text()
        return cluster.kubectl(
            "exec", in_namespace, head, "--", "python", "-c", program, str(kills)
        )


@contextmanager
def elastic_ray_train(cluster: Cluster, log: StepLog, tuned: bool) -> Iterator[None]:
    """Run the logged steps under Ray Train, on one or two workers that each have their own node."""
    spec = _cluster_spec(cluster)
    (workers,) = spec["workerGroupSpecs"]
    pod, (mounted,) = workers["template"]["spec"], log.pod_spec["containers"]
    container = pod["containers"][0] | {"volumeMounts": mounted["volumeMounts"]}
    if tuned:
        container["env"] = [
            *container["env"],
            *({"name": n, "value": v} for n, v in _TUNED.items()),
        ]
    pod = pod | {"containers": [container], "volumes": log.pod_spec["volumes"]}
    spec["headGroupSpec"]["template"] = {
        "spec": pod | {"nodeSelector": cluster.system_node_selector}
    }
    workers |= {"rayStartParams": {"num-cpus": "1"}} | on_each_node({"template": {"spec": pod}})
    with _created(cluster, "RayCluster", spec) as (in_namespace, _):
        _wait(cluster, in_namespace, "raycluster", "state", "ready")
        head = cluster.kubectl("get", "pods", in_namespace, "-l=ray.io/node-type=head", "-o=name")
        command = ["python", f"{MOUNT}/{SCRIPT.name}", MOUNT]
        with subprocess.Popen(
            ["kubectl", "exec", in_namespace, head.strip(), "--", *command],
            env=os.environ | cluster.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as driver:
            try:
                yield
            finally:
                driver.kill()
