"""Benchmarks the operator's CPU, memory and writes, with 1,000 groups and with one huge group.

The API server, the controller manager and the operator are real. Pods and coordinators are
simulated. Writes are counted in the API server's audit log, and CPU and memory by the kernel.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from bench.report import bound, verdict
from hack import isolated, paths
from hack.simulation import Simulation, running_simulation
from hack.simulation.api import RequestFailed
from hack.simulation.replica import ReplicaProcess
from hack.waiting import wait_for
from kubecollective_worker.contracts.protocol import REPORT_WAIT_SECONDS

_SMALL = {"workers": [{"replicas": 2, "ranksPerPod": 2}]}
_BASELINE_GROUPS = 100
_ADDED_GROUPS = 5
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Burst:
    groups: int
    cpu: float
    mebibytes: float
    seconds: float

    def __str__(self) -> str:
        return (
            f"{self.cpu:.1f} s of CPU ({self.cpu / self.groups * 1000:.0f} ms a group), "
            f"{self.mebibytes:.0f} MiB, all Ready after {self.seconds:.0f} s"
        )


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1000)
    # Long enough for the request that waits at each coordinator to be renewed once.
    parser.add_argument("--settled-seconds", type=float, default=REPORT_WAIT_SECONDS)
    parser.add_argument("--only", choices=["many", "huge"])
    options = parser.parse_args(arguments)
    if isolated.routed_interfaces():
        again = [sys.executable, "-m", "hack.simulation", "python", "-m", "bench.scale"]
        subprocess.run([*again, *arguments], cwd=paths.ROOT, check=True)
        return
    if options.only != "huge":
        with running_simulation() as world:
            _many_groups(world, options.groups, options.settled_seconds)
    if options.only != "many":
        with running_simulation() as world:
            _one_huge_group(world)


def _many_groups(world: Simulation, count: int, settled_seconds: float) -> None:
    with world.operator(watch_namespace=world.namespace("few")) as operator:
        few = _burst(world, operator, "few", _BASELINE_GROUPS)
    with world.operator(watch_namespace=world.namespace("many")) as operator:
        many = _burst(world, operator, "many", count)
        met = many.cpu <= 60 * count / 1000 and many.mebibytes <= 250
        verdict(f"{count} groups at once", str(many), "60 ms a group, 250 MiB", met)
        growth = (many.cpu / many.groups) / (few.cpu / few.groups)
        found = f"{growth:.2f} times the CPU a group of {few.groups} groups: {few}"
        verdict("growth", found, "linear: at most 1.25", growth <= 1.25)

        writes, cpu = _writes(world), operator.cpu_seconds()
        time.sleep(settled_seconds)
        share = (operator.cpu_seconds() - cpu) / settled_seconds
        writes = _writes(world) - writes
        found = f"{writes} writes, {share:.2%} of a core"
        verdict("settled", found, "no writes, under 2%", not writes and share < 0.02)

        waits = [
            _time_added_group(world, "many", f"new{number}") for number in range(_ADDED_GROUPS)
        ]
        bound("a new group's RayCluster", waits, at_most=1)
        _wait_until_idle(operator)

    writes = _writes(world)
    with world.operator(watch_namespace="many") as operator:
        # Each group is reconciled before its coordinator has answered, and again after.
        reconciles = "reconcile_seconds_count"
        wait_for(
            lambda: operator.metric(reconciles) >= count,
            "every group",
            _TIMEOUT_SECONDS,
            interval=0.5,
        )
        _wait_until_idle(operator)
        cost = f"{operator.cpu_seconds():.1f} s of CPU, {operator.peak_mebibytes():.0f} MiB"
        writes = _writes(world) - writes
        verdict("a restart", f"{writes} writes, {cost}", "no writes", not writes)


def _burst(world: Simulation, operator: ReplicaProcess, namespace: str, count: int) -> Burst:
    operator.wait_until_ready()
    operator.wait_until_leading()
    names = [f"group{number}" for number in range(count)]
    cpu, start = operator.cpu_seconds(), time.monotonic()
    world.create(namespace, _SMALL, *names)
    world.wait_for_phase("Ready", namespace, *names, timeout=_TIMEOUT_SECONDS)
    seconds = time.monotonic() - start
    _wait_until_idle(operator)
    return Burst(count, operator.cpu_seconds() - cpu, operator.peak_mebibytes(), seconds)


def _time_added_group(world: Simulation, namespace: str, name: str) -> float:
    def has_cluster() -> bool:
        try:
            world.call("GET", f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{name}")
        except RequestFailed:
            return False
        return True

    start = time.monotonic()
    world.create(namespace, _SMALL, name)
    wait_for(has_cluster, f"the RayCluster {name}", interval=0.01)
    seconds = time.monotonic() - start
    world.wait_for_phase("Ready", namespace, name)
    return seconds


def _one_huge_group(world: Simulation) -> None:
    namespace = world.namespace("huge")

    def form(pods: int) -> tuple[int, float]:
        # As long as a name may be without being shortened, so that the pods' names are long too.
        name, writes = f"pods{pods}-".ljust(41, "x"), world.plane.writes()
        world.create(namespace, {"workers": [{"replicas": pods, "ranksPerPod": 8}]}, name)
        world.wait_for_phase("Ready", namespace, name, timeout=_TIMEOUT_SECONDS)
        _wait_until_idle(operator)
        size = len(json.dumps(world.status(namespace, name), separators=(",", ":")))
        if not (made := (world.plane.writes() - writes)["collectivegroups/status"]):
            raise RuntimeError(f"The audit log shows no status write for {name}, which is Ready.")
        return made, size / 1024

    with world.operator() as operator:
        operator.wait_until_ready()
        baseline, _ = form(8)
        cpu = operator.cpu_seconds()
        writes, kibibytes = form(512)
        verdict(
            "4,096 ranks in 512 pods",
            f"status of {kibibytes:.0f} KiB, {writes} status writes ({baseline} for 8 pods), "
            f"{operator.cpu_seconds() - cpu:.1f} s of CPU, {operator.peak_mebibytes():.0f} MiB",
            "under 256 KiB, and writes that do not grow",
            # In either group, a step may pass too quickly to get a status write of its own.
            kibibytes < 256 and writes <= baseline + 2,
        )


def _wait_until_idle(operator: ReplicaProcess) -> None:
    """Wait until the operator has made no reconcile for longer than its rate limit or its polls."""
    done = -1.0
    while done != (done := operator.metric("reconcile_seconds_count")):
        time.sleep(2.5)


def _writes(world: Simulation) -> int:
    """The operator's writes so far, without renewals of the Lease. Call it once a group exists."""
    counts = world.plane.writes()
    if not counts["collectivegroups/status"]:
        raise RuntimeError("The audit log shows no write of a status, so none would count.")
    return sum(count for resource, count in counts.items() if resource != "leases")


if __name__ == "__main__":
    main(sys.argv[1:])
