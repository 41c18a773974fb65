"""The real Kueue, for RayClusters only. Its manifests and its binary come from its Go module."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from hack import golang
from hack.cluster.images import LOCAL_REGISTRY, archive
from hack.cluster.layout import HUB, SERVICE_NETWORK, Node
from hack.cluster.local import LocalCluster
from hack.cluster.machine import Machine

VERSION = "0.17.0"
API_VERSION = "kueue.x-k8s.io/v1beta2"

_MODULE = "sigs.k8s.io/kueue"
_IMAGE = f"{LOCAL_REGISTRY}/kueue:dev"
_CONFIGURATION = {
    "apiVersion": "config.kueue.x-k8s.io/v1beta2",
    "kind": "Configuration",
    "health": {"healthProbeBindAddress": ":8081"},
    "leaderElection": {"leaderElect": False},
    "integrations": {"frameworks": ["ray.io/raycluster"]},
}


@contextmanager
def installed(cluster: LocalCluster, namespace: str) -> Iterator[None]:
    """Install Kueue. Its webhooks apply to one namespace, so nothing else depends on it."""
    binary = golang.program("kueue", f"{_MODULE}/cmd/kueue", VERSION).read_bytes()
    cluster.load({"kueue": archive([_IMAGE], {"/manager": binary}, User="65532:65532")})
    objects = _objects(cluster, namespace)
    # The API server calls webhooks at their Services' addresses, which only nodes can translate.
    Machine(cluster.state, HUB).ip("route", "replace", SERVICE_NETWORK, "via", Node(1).address)
    try:
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f-", input=objects)
        deployment = ("deployment/kueue-controller-manager", "--namespace=kueue-system")
        cluster.kubectl("rollout", "status", *deployment, "--timeout=180s")
        yield
    finally:
        cluster.kubectl("delete", "--ignore-not-found", "--wait=false", "-f-", input=objects)


def _objects(cluster: LocalCluster, namespace: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config")
        shutil.copytree(golang.manifests("kueue", _MODULE, VERSION, "config"), config)
        settings = config / "components" / "manager" / "controller_manager_config.yaml"
        settings.write_text(json.dumps(_CONFIGURATION))
        rendered = cluster.kubectl("kustomize", str(config / "default"))

    # Discovery would fail for every client of the cluster while that API's pod is starting.
    objects = [o for o in yaml.load_all(rendered, yaml.CSafeLoader) if o["kind"] != "APIService"]
    for each in objects:
        for webhook in each.get("webhooks", []):
            webhook["namespaceSelector"] = {
                "matchLabels": {"kubernetes.io/metadata.name": namespace}
            }
        if each["kind"] == "Deployment":
            pod = each["spec"]["template"]["spec"]
            pod["nodeSelector"] = cluster.system_node_selector
            manager = pod["containers"][0]
            manager |= {"image": _IMAGE, "imagePullPolicy": "Never", "resources": {}}
            manager["readinessProbe"] |= {"initialDelaySeconds": 0, "periodSeconds": 1}
            manager["livenessProbe"]["timeoutSeconds"] = 10
    return "".join(map(json.dumps, objects))
