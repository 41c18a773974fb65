"""Benchmarks the ray backend against Gloo in real pods, and against Open MPI on the host."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import kubecollective as kc
from bench import ray_backend_chart, report
from bench import ray_backend_ranks as ranks
from bench.ray_backend_chart import Figures, size_name
from hack.cluster import Cluster, running_cluster
from hack.groups import applied, on_each_node

KIB, MIB = 1 << 10, 1 << 20
MEMORY_SIZES = (64 * MIB, 640 * MIB)
#: Memory is flat if ten times the tensor takes no more than this much more.
FLAT_BYTES = 4 * MIB
_IDLE_PERCENT, _IDLE_TRIES = 20, 60


@contextlib.contextmanager
def ready_group(cluster: Cluster, pods: int, ranks_per_pod: int) -> Iterator[kc.Group]:
    role = on_each_node({"replicas": pods, "ranksPerPod": ranks_per_pod})
    with (
        cluster.namespace("bench") as namespace,
        applied(cluster, namespace, "ray-backend", {"backend": "ray", "workers": [role]}) as group,
    ):
        verification = group.wait_ready().verification
        if pods > 1 and not (verification and verification.transport == "Gloo"):
            raise RuntimeError(f"The pods do not reach each other: {verification}")
        with kc.connect(group.name, namespace) as client:
            yield client


def wait_until_idle() -> None:
    """A new pod goes on to import torch in its standby processes, which takes a core."""
    if all(psutil.cpu_percent(1) > _IDLE_PERCENT for _ in range(_IDLE_TRIES)):
        raise RuntimeError("Something else keeps this machine busy.")


def all_reduce(group: kc.Group, sizes: list[int], through_ray: bool = False) -> Figures:
    figures: Figures = group.run(ranks.all_reduce_in_group, sizes, through_ray, timeout=600)[0]
    return figures


def compare(measure: str, times: dict[str, float], at_most: float | None) -> None:
    report.compare(measure, [times["ray"]], "Gloo", [times["gloo"]], at_most)


def one_pod(cluster: Cluster) -> Figures:
    with ready_group(cluster, 1, 2) as group:
        (busy,) = all_reduce(group, [4 * KIB]).values()
        compare("all-reduce of 4 KiB, 1 pod of 2 ranks, just after Ready", busy, None)
        wait_until_idle()
        figures = all_reduce(group, ranks.SIZES)
        for size in ranks.SIZES:
            target = 0.05 if size == 4 * KIB else 1 / 6 if size >= 4 * MIB else None
            measure = f"all-reduce of {size_name(size)}, 1 pod of 2 ranks"
            compare(measure, figures[str(size)], target)
        compare("DDP step, 1 pod of 2 ranks", group.run(ranks.ddp_step_in_group)[0], 1)
    return figures


def two_pods_of_one(cluster: Cluster) -> None:
    with ready_group(cluster, 2, 1) as group:
        wait_until_idle()
        for size, times in all_reduce(group, ranks.SIZES).items():
            measure = f"all-reduce of {size_name(int(size))}, 2 pods of 1 rank"
            compare(measure, times, 1.05 if int(size) >= 256 * KIB else None)


def two_pods_of_two(cluster: Cluster) -> Figures:
    with ready_group(cluster, 2, 2) as group:
        wait_until_idle()
        figures = all_reduce(group, ranks.SIZES, through_ray=True)
        for size, times in figures.items():
            measure = f"all-reduce of {size_name(int(size))}, 2 pods of 2 ranks"
            compare(measure, times, 0.6 if int(size) >= 256 * KIB else 0.8)
            compare("  through Ray", times | {"ray": times["through Ray"]}, None)
        for each in (4 * MIB, 16 * MIB, 64 * MIB):
            times = group.run(ranks.leaders_alone, each)[0]
            measure = f"Gloo's all-reduce of {size_name(each)} between the two leaders alone"
            report.compare(measure, [times["leaders"]], "all 4 ranks", [times["gloo"]], None)
        for each in (64 * KIB, 16 * MIB):
            for kind, times in group.run(ranks.operations_in_group, each, timeout=600)[0].items():
                compare(f"{kind} of {size_name(each)}, 2 pods of 2 ranks", times, None)
        compare("DDP step, 2 pods of 2 ranks", group.run(ranks.ddp_step_in_group)[0], None)
        report_memory(*(group.run(ranks.extra_memory, size, timeout=600) for size in MEMORY_SIZES))
    return figures


def report_memory(small: list[dict[str, int]], large: list[dict[str, int]]) -> None:
    """Each argument has, for each rank, the extra bytes of each collective."""
    for kind in small[0]:
        most = [max(rank[kind] for rank in found) for found in (small, large)]
        found = ", ".join(
            f"{extra / MIB:.1f} MiB for {size_name(size)}"
            for extra, size in zip(most, MEMORY_SIZES, strict=True)
        )
        report.verdict(f"extra memory of {kind}", found, "flat", most[1] <= most[0] + FLAT_BYTES)


def beside_open_mpi() -> None:
    """No pod has Open MPI, so mpiexec starts these two ranks on the host."""
    launch = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", ranks.__name__, f"{folder}/store"]
        output = subprocess.check_output([sys.executable, "-m", "hack.isolated", *launch, *program])
    for size, times in json.loads(output.splitlines()[-1]).items():
        measure = f"all-reduce of {size_name(int(size))}, 2 ranks on the host"
        target = 1 if int(size) >= 4 * MIB else None
        report.compare(measure, [times["ray"]], "Open MPI", [times["mpi"]], target)
        print(
            f"         Gloo {report.seconds(times['gloo'])}, one add {report.seconds(times['add'])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="also draw the figures in this SVG file")
    chart = parser.parse_args().chart
    beside_open_mpi()
    with running_cluster() as cluster:
        panels = {"1 pod of 2 ranks": one_pod(cluster)}
        two_pods_of_one(cluster)
        panels["2 pods of 2 ranks"] = two_pods_of_two(cluster)
    if chart:
        chart.write_text(ray_backend_chart.draw(panels))


if __name__ == "__main__":
    main()
