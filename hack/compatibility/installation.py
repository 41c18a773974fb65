"""Puts the release's chart and operator on the local cluster, and upgrades them to today's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack import paths
from hack.cluster import LocalCluster, chart, quick_images
from hack.cluster.images import LOCAL_REGISTRY
from hack.compatibility import release
from hack.waiting import wait_for

RELEASED_IMAGE = f"{LOCAL_REGISTRY}/operator:{release.COMMIT[:7]}"
_HERE = f"--namespace={chart.NAMESPACE}"


@contextmanager
def released_operator(cluster: LocalCluster) -> Iterator[None]:
    """Needs the quick images. However the block ends, today's chart and operator are back."""
    tree = release.tree()
    image = quick_images.operator_archive(RELEASED_IMAGE, release.source_roots(tree))
    cluster.load({"released-operator": image})
    try:
        _helm_upgrade(cluster, tree, RELEASED_IMAGE)
        yield
    finally:
        if not _is_running(cluster, cluster.images.operator):
            chart.deploy(cluster)
            _wait_until_running(cluster, cluster.images.operator)


def upgrade(cluster: LocalCluster) -> None:
    """Upgrade as docs/install.md says, and wait until today's operator leads."""
    _helm_upgrade(cluster, paths.ROOT, cluster.images.operator)


def leader(cluster: LocalCluster) -> str:
    """The name of the operator's pod that holds the Lease."""
    holder = "-o=jsonpath={.spec.holderIdentity}"
    return cluster.kubectl("get", "lease", chart.RELEASE, _HERE, "--ignore-not-found", holder)


def _helm_upgrade(cluster: LocalCluster, tree: Path, image: str) -> None:
    folder = tree / chart.FOLDER.relative_to(paths.ROOT)
    cluster.helm(
        *("upgrade", chart.RELEASE, str(folder), _HERE, "--reset-then-reuse-values", "--wait"),
        *("--force-conflicts", f"--set-string=image.tag={image.rpartition(':')[2]}"),
    )
    _wait_until_running(cluster, image)


def _wait_until_running(cluster: LocalCluster, image: str) -> None:
    wait_for(lambda: _is_running(cluster, image), f"the operator from {image}", 180, interval=0.5)


def _is_running(cluster: LocalCluster, image: str) -> bool:
    """Whether the Deployment and all its pods have this image, and one of the pods leads."""
    listed = json.loads(cluster.kubectl("get", "deployments,pods", _HERE, "-o=json"))["items"]
    specs = [each["spec"].get("template", each)["spec"] for each in listed]
    images = {spec["containers"][0]["image"] for spec in specs}
    return images == {image} and leader(cluster) in {each["metadata"]["name"] for each in listed}
