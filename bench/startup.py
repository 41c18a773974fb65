"""Benchmarks a group's start and deletion against KubeRay, alone and with Ray Train."""

import re
import time

from bench import baselines, report
from hack.cluster import Cluster, running_cluster
from hack.groups import applied

ROUNDS = 3
SETTLED_SECONDS = 20
_WRITE = re.compile(
    r'^apiserver_request_total\{.*resource="(\w+)"'
    r'.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)',
    re.MULTILINE,
)
#: Kubelets and leader elections write these, with or without any group.
_HEARTBEATS = ("leases", "nodes", "subjectaccessreviews", "tokenreviews")


def writes(cluster: Cluster) -> int:
    """The API server's count of writes so far, without heartbeats. Call it once a group exists."""
    counts = _WRITE.findall(cluster.kubectl("get", "--raw=/metrics"))
    if not any(resource == "collectivegroups" for resource, _ in counts):
        raise RuntimeError(
            "The API server's metrics show no write of a group, so none would count."
        )
    return sum(round(float(count)) for resource, count in counts if resource not in _HEARTBEATS)


def start_and_delete(
    cluster: Cluster, ranks_per_pod: int, settle: bool = False
) -> tuple[float, float]:
    """Seconds from apply to Ready, and from delete until the object is gone.

    With `settle`, it also counts the API writes while the group is Ready and idle.
    """
    spec = {"workers": [{"replicas": 2, "ranksPerPod": ranks_per_pod}]}
    with cluster.namespace("bench") as namespace:
        start = time.time()
        with applied(cluster, namespace, "startup", spec) as group:
            status = group.wait_ready(timeout=400)
            ready = time.time() - start
            if status.ready_ranks != 2 * ranks_per_pod:
                raise RuntimeError(f"The group is Ready with {status.ready_ranks} ranks.")
            if settle:
                group.kubectl("wait", "raycluster/startup", "--for=jsonpath={.status.state}=ready")
                before = writes(cluster)
                time.sleep(SETTLED_SECONDS)
                made = writes(cluster) - before
                found = f"{made} in {SETTLED_SECONDS} s, of {before} since the cluster started"
                report.verdict("API writes with a settled group", found, "none", made == 0)
            start = time.time()
            group.delete()
            return ready, group.wait_gone().received_at - start


def main() -> None:
    with running_cluster() as cluster:
        ours, clusters, tuned, jobs = [], [], [], []
        for number in range(ROUNDS):
            ours.append(start_and_delete(cluster, 1, settle=number == ROUNDS - 1))
            clusters.append(baselines.ray_cluster_seconds(cluster))
            tuned.append(baselines.ray_cluster_seconds(cluster, tuned_probes=True))
            jobs.append(baselines.ray_job_seconds(cluster))
        ready, gone = zip(*ours, strict=True)
        report.compare("Apply to Ready", ready, "a RayCluster turns ready", clusters, 1)
        report.compare("Apply to Ready", ready, "the same with tuned probes", tuned, None)
        report.compare("Apply to Ready", ready, "a RayJob's first all-reduce", jobs, 0.4)
        report.bound("Delete to gone", gone, 10)
        seconds, _ = start_and_delete(cluster, 8)
        print(f"met    16 real ranks: Ready in {report.seconds(seconds)} (target: Ready)")


if __name__ == "__main__":
    main()
