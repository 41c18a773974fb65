"""Bring the chosen cluster up, with KubeRay and the chart on it, and take it down again."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.cluster import chart, kuberay, quick_images
from hack.cluster.choice import Choice
from hack.cluster.client import Cluster
from hack.cluster.local import LocalCluster, prepare_host
from hack.once import locked


@contextmanager
def running_cluster(choice: Choice | None = None, *, redeploy: bool = False) -> Iterator[Cluster]:
    """The cluster that is up, or else a new one that lasts as long as the block."""
    choice = choice or Choice.from_environment()
    if cluster := _find(choice):
        yield up(choice) if redeploy else cluster
        return
    try:
        yield up(choice)
    finally:
        down(choice)


def up(choice: Choice) -> Cluster:
    """Start whatever is not running, and restart the operator from today's source."""
    with locked(choice.folder):
        cluster = _local(choice)
        if not kuberay.is_installed(cluster):
            _say(f"Installing KubeRay {choice.kuberay}")
            kuberay.install(cluster, choice.kuberay)
        _say("Deploying the operator")
        chart.deploy(cluster)
        kuberay.wait_until_ready(cluster)
    return cluster


def down(choice: Choice) -> None:
    with locked(choice.folder):
        LocalCluster.at(choice.folder).stop()


def _find(choice: Choice) -> Cluster | None:
    cluster = LocalCluster.at(choice.folder)
    return cluster if cluster.is_up else None


def _local(choice: Choice) -> Cluster:
    prepare_host()
    cluster = LocalCluster.at(choice.folder)
    archives: dict[str, bytes | Path] = {**quick_images.archives()}
    if cluster.is_up:
        cluster.load(archives)
        for node in cluster.nodes:
            cluster.power_on(node)
        return cluster
    archives["kuberay"] = kuberay.image(choice.kuberay)
    _say(f"Starting Kubernetes with {choice.nodes} nodes")
    cluster.start(choice.nodes, archives, quick_images.mounts())
    return cluster


def _say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
