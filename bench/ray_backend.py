"""Benchmarks the ray backend against Gloo and Open MPI: in one pod, across two, and under DDP."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import kubecollective as kc
from bench import ray_backend_chart, ray_backend_ranks, report
from bench.ray_backend_chart import Figures, size_name
from hack.cluster import running_cluster
from hack.groups import applied, on_each_node

SMALL, LARGE = 256 << 10, 4 << 20


def one_pod() -> Figures:
    """Measure two ranks on this host. They use all three libraries, so mpiexec starts them."""
    launch = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [sys.executable, "-m", ray_backend_ranks.__name__, f"{folder}/store"]
        output = subprocess.check_output([sys.executable, "-m", "hack.isolated", *launch, *ranks])
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


def two_pods() -> Figures:
    spec = {"backend": "ray", "workers": [on_each_node({"replicas": 2, "ranksPerPod": 2})]}
    with (
        running_cluster() as cluster,
        cluster.namespace("bench") as namespace,
        applied(cluster, namespace, "ray-backend", spec) as group,
    ):
        group.wait_ready()
        with kc.connect(group.name, namespace) as client:
            figures: Figures = client.run(ray_backend_ranks.in_a_group, timeout=600)[0]
            return figures


def report_one_pod(figures: Figures) -> None:
    for size in ray_backend_ranks.SIZES:
        times, measure = figures[str(size)], f"all-reduce of {size_name(size)}, 2 ranks in a pod"
        ours = [times["ray"]]
        if size <= SMALL or size >= LARGE:
            report.compare(measure, ours, "Gloo", [times["gloo"]], 1 / (8 if size <= SMALL else 4))
        if size >= LARGE:
            report.compare(measure, ours, "Open MPI", [times["mpi"]], 1)
        every = ", ".join(f"{name} {report.seconds(time)}" for name, time in times.items())
        print(f"       {size_name(size)}: {every}")
    ours_ddp, gloo = figures["ddp"]["ray"], figures["ddp"]["gloo"]
    report.compare(
        "DDP step, 25 million parameters, 2 ranks in a pod", [ours_ddp], "Gloo", [gloo], 1
    )


def report_two_pods(figures: Figures) -> None:
    for size in ray_backend_ranks.SIZES:
        times, measure = figures[str(size)], f"all-reduce of {size_name(size)}, 2 pods of 2 ranks"
        report.compare(measure, [times["ray"]], "Gloo", [times["gloo"]], 1 if size >= LARGE else 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="also draw the figures in this SVG file")
    chart = parser.parse_args().chart
    report_one_pod(one := one_pod())
    report_two_pods(two := two_pods())
    if chart:
        panels = {"2 ranks in a pod": one, "2 pods of 2 ranks": two}
        chart.write_text(ray_backend_chart.draw(panels))


if __name__ == "__main__":
    main()
