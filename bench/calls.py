"""Benchmarks `group.run` against a bare Ray call, and `kubectl collective run` against torchrun."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import kubecollective as kc
from bench import report
from bench.baselines import ray_train_output
from bench.output import PROGRAMS, printed_times
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, applied, on_each_node

REPEATS = 3
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.ones(1)
dist.all_reduce(value)
print("sum", int(value), flush=True)
dist.destroy_process_group()
"""


def warm_call(group: AppliedGroup) -> tuple[list[float], list[float]]:
    """Seconds for one all-reduce through `run`, and through Ray alone."""
    assert group.status.coordinator
    driver = (PROGRAMS / "warm_calls.py").read_text()
    python = ("env", "PYTHONPATH=/kubecollective", "python")
    output = group.exec(group.status.coordinator.pod, *python, "-c", driver, container="ray-head")
    seconds = json.loads(output.splitlines()[-1])
    return seconds["run"], seconds["ray"]


def forwarded_call(group: AppliedGroup) -> list[float]:
    """Seconds for one all-reduce through `run`, from outside the cluster."""
    times = []
    with kc.connect(group.name, group.namespace) as client:
        for _ in range(200):
            start = time.perf_counter()
            totals = client.run(lambda ctx: kc.all_reduce(1))
            times.append(time.perf_counter() - start)
            if totals != [2, 2]:
                raise RuntimeError(f"the all-reduce gave {totals}")
    return times


def errors(group: AppliedGroup) -> list[float]:
    """Seconds until one rank's exception reaches the caller, while the other is in a collective."""
    times = []
    with kc.connect(group.name, group.namespace) as client:
        for _ in range(5):
            client.run(lambda ctx: None)
            start = time.perf_counter()
            try:
                client.run(lambda ctx: kc.all_reduce(1 // ctx.rank))
            except kc.RankError as error:
                times.append(time.perf_counter() - start)
                if not isinstance(error.__cause__, ZeroDivisionError):
                    raise
            else:
                raise RuntimeError("the call did not raise")
    return times


def edit_and_run(group: AppliedGroup) -> tuple[list[float], list[float]]:
    """Seconds to a script's first collective: with the plugin, and with torchrun."""

    def torchrun(ctx: kc.Context) -> float:
        # Timed inside the pod, so that the baseline pays nothing for getting there.
        from kubecollective_worker.host import network, rundir

        with tempfile.TemporaryDirectory() as folder, network.bound_socket(ctx.seat.host) as held:
            Path(folder, "script.py").write_text(SCRIPT)
            host, port = kc.broadcast((ctx.seat.host, held.getsockname()[1]))
            options = [f"--nnodes={ctx.world_size}", f"--node-rank={ctx.rank}"]
            options += [f"--master-addr={host}", f"--master-port={port}"]
            command = ["torchrun", *options, "script.py"]
            return seconds_to_sum(command, folder, rundir.container_environment())

    def seconds_to_sum(
        command: Sequence[str], folder: str, environment: dict[str, str] | None = None
    ) -> float:
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            assert process.stdout
            times = [time.perf_counter() for line in process.stdout if line.endswith("sum 2\n")]
        if process.returncode or not times:
            raise RuntimeError(f"{command[0]} did not give the right sum")
        return times[0] - start

    plugin = ["kubectl", "collective", "run", group.name, f"--namespace={group.namespace}"]
    ours, theirs = [], []
    with kc.connect(group.name, group.namespace) as client, tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        for _ in range(REPEATS):
            ours.append(seconds_to_sum([*plugin, "--", "python", "script.py"], folder))
            theirs.append(min(client.run(torchrun, timeout=120)))
    return ours, theirs


def main() -> None:
    spec = {"workers": [on_each_node({"replicas": 2})]}
    with running_cluster() as cluster:
        with (
            cluster.namespace("bench") as namespace,
            applied(cluster, namespace, "calls", spec) as group,
        ):
            group.wait_ready()
            run, ray = warm_call(group)
            report.compare("Warm run, from a pod", run, "bare Ray call", ray, 3)
            forwarded = report.seconds(statistics.median(forwarded_call(group)))
            print(f"       Warm run, through a port-forward: {forwarded} (no target)", flush=True)
            plugin, torchrun = map(statistics.median, edit_and_run(group))
            report.verdict(
                "kubectl collective run, to the first collective",
                f"{report.seconds(plugin)}; torchrun {report.seconds(torchrun)}",
                "at most 1 s more",
                plugin - torchrun <= 1,
            )
            report.bound("An exception, to the caller", errors(group), 2)
        output = ray_train_output(cluster, kills=0)
    train = printed_times("reduced", output)[0] - printed_times("started", output)[0]
    report.compare("Warm run, from a pod", run, "starting Ray Train", [train], 1 / 500)


if __name__ == "__main__":
    main()
