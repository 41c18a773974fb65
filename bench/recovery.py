"""Benchmarks recovery from SIGKILL against torchrun and Ray Train, and how soon status shows it."""

import time

import kubecollective as kc
from bench import baselines, report, warm
from bench.output import PROGRAMS, gaps_after_kills
from hack.cluster import Cluster, LocalCluster, running_cluster
from hack.groups import AppliedGroup, applied
from kubecollective_worker.coordinator.state_machine import STEADY_JOB_SECONDS

KILLS = 5
#: Long enough for the next standby to import torch.
_STANDBY_SECONDS = 5
_PROGRAM = ["python", "-c", (PROGRAMS / "killed.py").read_text(), str(KILLS)]
_RECOVERY = {"recovery": {"maxRestarts": KILLS + 1}, "releaseAfterFinishedSeconds": 600}


def kill_warm_rank(group: AppliedGroup, client: kc.Group) -> tuple[float, float]:
    """Seconds to the next all-reduce, and until status names the rank, as a client sees them."""
    restarts, since = group.status.restarts, len(group.history)
    start, healed = warm.kill_rank(client, _STANDBY_SECONDS)
    blamed = group.wait_for_version(
        lambda s: s.group.status.restarts > restarts, "the blame", 60, since
    )
    if not (failure := blamed.group.status.last_failure) or failure.rank != 1:
        raise RuntimeError(f"Rank 1 was killed, and the status blames: {failure}")
    return healed - start, blamed.received_at - start


def job_and_torchrun(
    cluster: Cluster, namespace: str, program: list[str], pause: float, **fields: object
) -> tuple[list[float], list[float]]:
    """Seconds from each kill to the next all-reduce: in a job, and under torchrun.

    The job's kills are `pause` apart, so that each is a first failure, with no back-off.
    """
    role = {"ranksPerPod": 2, "command": [*program, str(pause)], **fields}
    with applied(cluster, namespace, "job", _RECOVERY | {"workers": [role]}) as group:
        status = group.wait(lambda status: status.completion_time, "the job's end", timeout=400)
        found = f"{status.phase} after {status.restarts} restarts"
        recovered = (status.phase, status.restarts) == ("Succeeded", KILLS)
        report.verdict(f"A job killed {KILLS} times", found, "recovers every time", recovered)
        pod = status.workers[0].pods[0].name
        ours = group.kubectl("logs", pod, "-c=worker")
        options = ["--standalone", "--nproc-per-node=2", f"--max-restarts={KILLS}", "--no-python"]
        theirs = group.exec(pod, "torchrun", *options, *program, "1")
    return gaps_after_kills(ours, KILLS), gaps_after_kills(theirs, KILLS)


def power_off(cluster: LocalCluster, group: AppliedGroup) -> float:
    node, since, start = group.wait_ready().workers[0].pods[0].node, len(group.history), time.time()
    cluster.power_off(node)
    try:
        seen = group.wait_for_version(
            lambda s: s.group.status.phase != "Ready", "Ready false", 120, since
        )
    finally:
        cluster.power_on(node)
    return seen.received_at - start


def main() -> None:
    with running_cluster() as cluster, cluster.namespace("bench") as namespace:
        ray_train = gaps_after_kills(baselines.ray_train_output(cluster, kills=3), kills=3)
        job, torchrun = job_and_torchrun(cluster, namespace, _PROGRAM, STEADY_JOB_SECONDS)
        report.compare("SIGKILL to all-reduce, job", job, "torchrun", torchrun, 1)
        spec = _RECOVERY | {
            "head": {"nodeSelector": cluster.system_node_selector},
            "workers": [
                {"ranksPerPod": 2, "nodeSelector": {"kubernetes.io/hostname": cluster.nodes[-1]}}
            ],
        }
        with applied(cluster, namespace, "warm", spec) as group:
            group.wait_ready()
            with kc.connect("warm", namespace) as client:
                kills = [kill_warm_rank(group, client) for _ in range(KILLS)]
            healing, blame = zip(*kills, strict=True)
            report.compare("SIGKILL to all-reduce, warm", healing, "torchrun", torchrun, 1 / 5)
            report.compare("SIGKILL to all-reduce, warm", healing, "Ray Train", ray_train, 1 / 30)
            report.bound("SIGKILL to the blame in status", blame, 2)
            if isinstance(cluster, LocalCluster):
                report.bound("Node powered off, to Ready false", [power_off(cluster, group)], 15)


if __name__ == "__main__":
    main()
