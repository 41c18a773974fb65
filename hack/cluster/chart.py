"""Install this checkout's chart, with the images that the cluster has."""

import json

from hack import paths
from hack.cluster.client import Cluster
from hack.errors import SetupError
from hack.waiting import wait_for

RELEASE = "kubecollective"
NAMESPACE = "kubecollective-system"
FOLDER = paths.ROOT / "charts" / "kubecollective"


def is_deployed(cluster: Cluster) -> bool:
    return bool(cluster.kubectl("get", "deployments", "--namespace", NAMESPACE, "-o=name"))


def deploy(cluster: Cluster) -> None:
    """Install or upgrade it, and return once the operator runs today's source."""
    repository, _, tag = cluster.images.operator.rpartition(":")
    values = {
        "image": {"repository": repository, "tag": tag, "pullPolicy": cluster.pull_policy},
        "workerImage": cluster.images.worker,
        "gpuWorkerImage": cluster.images.worker,
        "nodeSelector": cluster.system_node_selector,
    }
    upgrading = is_deployed(cluster)
    cluster.helm(
        *("upgrade", "--install", RELEASE, str(FOLDER), "--values=-", "--force-conflicts"),
        *("--namespace", NAMESPACE, "--create-namespace"),
        input=json.dumps(values),
    )
    if upgrading:  # the tag is the same, so Helm saw no reason to
        cluster.kubectl("delete", "pods", "--all", "--namespace", NAMESPACE)
    wait_for(lambda: _operator_is_ready(cluster), f"the operator in {NAMESPACE}", 180, interval=0.5)


def _operator_is_ready(cluster: Cluster) -> bool:
    """Whether every replica is. If one has crashed, raise at once with its own words."""
    inside = f"--namespace={NAMESPACE}"
    pods = json.loads(cluster.kubectl("get", "pods", inside, "-o=json"))["items"]
    ready = []
    for pod in pods:
        (container,) = pod["status"].get("containerStatuses") or [{}]
        if container.get("restartCount") and not container["ready"]:
            logs = ("logs", pod["metadata"]["name"], inside, "--previous", "--tail=30")
            raise SetupError(f"The operator crashed:\n{cluster.kubectl(*logs, check=False)}")
        ready.append(container.get("ready", False))
    return bool(ready) and all(ready)
