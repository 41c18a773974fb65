"""Bring the chosen cluster up, with KubeRay and the chart on it, and take it down again."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hack.cluster import chart, kuberay
from hack.cluster.choice import Choice
from hack.cluster.client import Cluster
from hack.cluster.provider import provider_for
from hack.once import locked


@contextmanager
def running_cluster(choice: Choice | None = None, *, redeploy: bool = False) -> Iterator[Cluster]:
    """The cluster that is up, or else a new one that lasts as long as the block."""
    choice = choice or Choice.from_environment()
    with locked(choice.folder):  # somebody may be halfway through starting it
        cluster = provider_for(choice).find()
    if cluster:
        yield up(choice) if redeploy else cluster
        return
    try:
        yield up(choice)
    finally:
        down(choice)


def up(choice: Choice) -> Cluster:
    """Start whatever is not running, and restart the operator from the current source."""
    with locked(choice.folder):
        _print_step("Preparing Kubernetes and the images")
        cluster = provider_for(choice).start()
        ours_to_wait_for = not kuberay.is_installed(cluster)
        if ours_to_wait_for:
            _print_step(f"Installing KubeRay {choice.kuberay}")
            kuberay.install(cluster, choice.kuberay)
        _print_step("Deploying the operator")
        chart.deploy(cluster)
        if ours_to_wait_for:
            kuberay.wait_until_ready(cluster)
    return cluster


def down(choice: Choice) -> None:
    with locked(choice.folder):
        provider_for(choice).stop()


def _print_step(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
