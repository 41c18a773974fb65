"""CollectiveGroups with their status, as the release's operator wrote them."""

import json

from hack.cluster import Cluster
from hack.compatibility import release
from hack.groups import Json
from kubecollective.api import API_VERSION, PLURAL

RECORDED = release.RECORDED / "objects.json"


def load() -> dict[str, Json]:
    """By the group's name and phase, such as `warm/Ready`."""
    return dict(json.loads(RECORDED.read_text()))


def last_of_each_phase(cluster: Cluster, namespace: str, since: str) -> dict[str, Json]:
    """Replays the namespace's groups from a resource version on. No model reads them on the way."""
    path = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"
    events = cluster.kubectl(
        "get", "--raw", f"{path}?watch=1&resourceVersion={since}&timeoutSeconds=2"
    )
    found = {}
    for event in map(json.loads, events.splitlines()):
        group, metadata = event["object"], event["object"]["metadata"]
        if phase := group["status"].get("phase"):
            del metadata["managedFields"]
            metadata["annotations"].pop("kubectl.kubernetes.io/last-applied-configuration")
            found[f"{metadata['name']}/{phase}"] = group
    return found
