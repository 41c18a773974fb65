"""Benchmarks a preloaded job's recovery from SIGKILL, to its next step, against torchrun."""

from bench import report
from bench.output import PROGRAMS
from bench.recovery import KILLS, job_and_torchrun
from hack.cluster import running_cluster

PROGRAM = (PROGRAMS / "killed_training.py").read_text()
#: For each kind of script, the target, and seconds in which its libraries are preloaded again.
KINDS = {"torch": (1 / 4, 12), "transformers": (1 / 8, 20)}


def main() -> None:
    with running_cluster() as cluster:
        for kind, (target, pause) in KINDS.items():
            program = ["python", "-c", PROGRAM, kind, str(KILLS)]
            with cluster.namespace("bench") as namespace:
                ours, theirs = job_and_torchrun(cluster, namespace, program, pause, preload=True)
            report.compare(f"SIGKILL to the next step, on {kind}", ours, "torchrun", theirs, target)


if __name__ == "__main__":
    main()
