"""Benchmarks a job's pause when it loses a pod or a node, and when it grows back."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from bench import baselines, report
from bench.step_log import Line, StepLog, step_log
from hack.cluster import LocalCluster, running_cluster
from hack.groups import AppliedGroup, Json, applied, on_each_node
from hack.waiting import wait_for
from kubecollective.api import GroupStatus

DELETIONS, POWER_CUTS, RESIZES = 5, 3, 7
#: For the next processes to be preloaded, and so that each fault is a first one, with no back-off.
_PAUSE_SECONDS = 15


@dataclass
class Job:
    group: AppliedGroup
    log: StepLog
    running: list[Line]

    def pause_at(self, fault: Callable[[], object], world_size: int = 2) -> float:
        time.sleep(_PAUSE_SECONDS)
        fault()
        return self.next_pause(world_size)

    def next_pause(self, world_size: int) -> float:
        self.running = self.log.attempt(self.running[0].attempt, world_size, timeout=700)
        return self.log.pause_before(self.running)

    def wait_for_spares(self, count: int) -> GroupStatus:
        def has_them(status: GroupStatus) -> bool:
            ready = sum(spare.ready for spare in status.workers[0].spares or ())
            return status.phase == "Ready" and ready == count

        return self.group.wait(has_them, "the spares", 300)

    def resize(self, **fields: int) -> None:
        (role,) = self.group.history[-1].group.spec.to_dict()["workers"]
        self.group.patch({"workers": [role | fields]})


@contextmanager
def job(
    cluster: LocalCluster, spread: bool = False, lease: int = 10, **fields: object
) -> Iterator[Job]:
    with step_log() as log, cluster.namespace("bench") as namespace:
        role = log.role(**{"replicas": 2, "preload": True, **fields})
        spec: Json = {
            "head": {"nodeSelector": cluster.system_node_selector},
            "workers": [on_each_node(role) if spread else role],
            "recovery": {"maxRestarts": 100, "shrinkAfterSeconds": 0, "leaseSeconds": lease},
        }
        with applied(cluster, namespace, "job", spec) as group:
            yield Job(group, log, log.attempt(world_size=2))


@contextmanager
def cordoned(cluster: LocalCluster, node: str) -> Iterator[None]:
    cluster.kubectl("cordon", node)
    try:
        yield
    finally:
        cluster.kubectl("uncordon", node)


def deletions(cluster: LocalCluster, spares: int) -> list[float]:
    def delete() -> None:
        pod = running.group.status.workers[0].pods[1]
        running.group.kubectl("delete", "pod", pod.name, "--wait=false")

    pauses = []
    with job(cluster, spares=spares) as running:
        for _ in range(DELETIONS):
            running.group.wait_ready(running.running[0].attempt - 1)
            running.wait_for_spares(spares)
            pauses.append(running.pause_at(delete))
    return pauses


def power_cut_with_spare(cluster: LocalCluster, lease: int) -> float:
    """One member is on the node that fails. The other and the spare are beside the head."""
    near, far, *_ = cluster.nodes
    with job(cluster, lease=lease) as running:
        nodes = sorted(pod.node for pod in running.group.wait_ready().workers[0].pods)
        for _ in range(nodes.count(near) - 1):
            _move_pod(cluster, running, away_from=near)
        for _ in range(nodes.count(far) - 1):
            _move_pod(cluster, running, away_from=far)
        with cordoned(cluster, far):
            running.resize(spares=1)
            running.wait_for_spares(1)
        try:
            return running.pause_at(lambda: cluster.power_off(far))
        finally:
            cluster.power_on(far)


def _move_pod(cluster: LocalCluster, running: Job, away_from: str) -> None:
    pod = next(pod for pod in running.group.status.workers[0].pods if pod.node == away_from)
    with cordoned(cluster, away_from):
        running.group.kubectl("delete", "pod", pod.name, "--wait=false")
        running.next_pause(2)


def power_cut_of_elastic_job(cluster: LocalCluster, lease: int) -> float:
    with job(cluster, spread=True, lease=lease, minReplicas=1) as running:
        try:
            return running.pause_at(lambda: cluster.power_off(cluster.nodes[1]), world_size=1)
        finally:
            cluster.power_on(cluster.nodes[1])


def power_cut_under_ray_train(cluster: LocalCluster, tuned: bool) -> float:
    with step_log() as log, baselines.elastic_ray_train(cluster, log, tuned):
        running = log.attempt(world_size=2, timeout=300)
        time.sleep(_PAUSE_SECONDS)
        cluster.power_off(cluster.nodes[1])
        try:
            return log.pause_before(log.attempt(running[0].attempt, timeout=900))
        finally:
            cluster.power_on(cluster.nodes[1])


def growths_and_kills(cluster: LocalCluster) -> tuple[list[float], list[float]]:
    """Both end in the same world. It is scaled, since after each loss it would wait longer."""
    grown, killed = [], []
    with job(cluster, minReplicas=1) as running:
        for _ in range(RESIZES):
            killed.append(running.pause_at((running.log.folder / "kill").touch))
            running.resize(replicas=1)
            running.next_pause(1)
            wait_for(lambda: len(running.group.pods("worker")) == 1, "the pod to go", 60, 1)
            running.resize(replicas=2)
            grown.append(running.next_pause(2))
    return grown, killed


def compare_deletions(cluster: LocalCluster) -> None:
    with_spare, without = deletions(cluster, spares=1), deletions(cluster, spares=0)
    report.compare("A pod deleted, with a spare", with_spare, "without", without, 1 / 10)


def compare_power_cuts(cluster: LocalCluster, tuned: bool) -> None:
    """Both sides have their default timeouts, or both are tuned to give a node up soon."""
    lease, how = (5, ", tuned") if tuned else (10, "")
    theirs = [power_cut_under_ray_train(cluster, tuned) for _ in range(POWER_CUTS)]
    for kind, cut in (
        ("with a spare", power_cut_with_spare),
        ("elastic", power_cut_of_elastic_job),
    ):
        ours = [cut(cluster, lease) for _ in range(POWER_CUTS)]
        report.bound(f"A node powered off, {kind}{how}", ours, 20)
        report.compare(f"A node powered off, {kind}{how}", ours, "elastic Ray Train", theirs, 1 / 3)


def compare_growth(cluster: LocalCluster) -> None:
    grown, killed = growths_and_kills(cluster)
    report.compare("Growing back", grown, "a killed rank", killed, 1)


PARTS: dict[str, Callable[[LocalCluster], None]] = {
    "pod": compare_deletions,
    "growth": compare_growth,
    "node": partial(compare_power_cuts, tuned=False),
    "tuned": partial(compare_power_cuts, tuned=True),
}


def main(parts: list[str]) -> None:
    if unknown := set(parts) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}.")
    with running_cluster() as cluster:
        if not isinstance(cluster, LocalCluster):
            sys.exit("This needs the local cluster, whose nodes can be powered off.")
        for part in parts or PARTS:
            PARTS[part](cluster)


if __name__ == "__main__":
    main(sys.argv[1:])
