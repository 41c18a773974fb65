"""Benchmarks DDP's step time, as `command` and through `run`, against torchrun in the same pods."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import kubecollective as kc
from bench import report, warm
from bench.output import PROGRAMS, printed_in_order
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, applied, on_each_node

PROGRAM = (PROGRAMS / "ddp_steps.py").read_text()
#: Two ranks share two cores, so each gets one thread, under both launchers.
_VARIABLES = {"OMP_NUM_THREADS": "1", "BENCH_TURNS": "200", "BENCH_TURN_SECONDS": "1"}
SPEC = {
    "env": [{"name": name, "value": value} for name, value in _VARIABLES.items()],
    "releaseAfterFinishedSeconds": 600,
}


def beside_torchrun(measure: str, group: AppliedGroup, ours: Callable[[], str]) -> None:
    (role,) = group.wait_ready().workers
    host = str(role.master_address).rpartition(":")[0]

    def torchrun(node: int) -> str:
        options = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={host}", "--no-python"]
        return group.exec(role.pods[node].name, "torchrun", *options, "python", "-c", PROGRAM, "1")

    with ThreadPoolExecutor() as pool:
        theirs = pool.map(torchrun, range(2))
        report.compare_in_pairs(
            measure,
            printed_in_order("step", ours()),
            "torchrun",
            printed_in_order("step", "".join(theirs)),
            1.01,
        )


def main() -> None:
    def as_command() -> str:
        status = job.wait(lambda status: status.completion_time, "the job's end", 900)
        return job.kubectl("logs", status.workers[0].pods[0].name, "-c=worker")

    def through_run() -> str:
        lines: list[str] = []
        with kc.connect("warm", namespace, output=lambda _, line: lines.append(line)) as client:
            warm.run_program(client, PROGRAM, "0")
        return "\n".join(lines)

    role = on_each_node({"replicas": 2})
    command = {"command": ["python", "-c", PROGRAM, "0"]}
    with running_cluster() as cluster, cluster.namespace("bench") as namespace:
        with applied(cluster, namespace, "job", SPEC | {"workers": [role | command]}) as job:
            beside_torchrun("DDP step, as command", job, as_command)
        with applied(cluster, namespace, "warm", SPEC | {"workers": [role]}) as group:
            beside_torchrun("DDP step, through run", group, through_run)


if __name__ == "__main__":
    main()
