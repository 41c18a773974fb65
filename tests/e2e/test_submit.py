"""Jobs from `kubectl collective submit`, in pods with an assigned uid and a read-only root."""

import hashlib
import random
import re
import sys

import pytest
import yaml

from hack.groups import AppliedGroup, manifest
from hack.waiting import wait_for
from tests import data_example
from tests.e2e.inspection import evict, logs, wait_until_nothing_is_left
from tests.e2e.test_locked_down import locked
from tests.plugin_processes import Plugin

TRAIN = """#!/usr/bin/env python
import hashlib, os, pathlib, signal, sys
pathlib.Path("written").touch()
digest = hashlib.sha256(pathlib.Path("link").read_bytes()).hexdigest()
print("found", digest, sorted(os.listdir()), sys.argv[1:])
signal.pause()
"""
HEAD = {"template": locked("ray-head", "coordinator")}


@pytest.fixture
def plugin(cluster, namespace, tmp_path):
    where = ["-n", namespace, "--kubeconfig", str(cluster.kubeconfig)]
    plugin = Plugin([sys.executable, "-m", "kubecollective.plugin", *where], tmp_path)
    yield plugin
    plugin.close()


@pytest.fixture
def job(cluster, namespace):
    cluster.kubectl(
        "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    group = AppliedGroup(cluster, namespace, "job")
    yield group
    group.delete()
    group.close()


@pytest.mark.slow
def test_the_code_outlives_the_head_and_the_workers_and_goes_with_the_job(job, plugin, tmp_path):
    role = {"template": locked("worker")}
    # The group is Ready only if the second role has found its class.
    roles = [role, role | {"role": "server", "actor": "server:Server"}]
    warm = {"head": HEAD, "workers": roles, "idleSuspendSeconds": 600}
    table = random.Random(0).randbytes(2_500_000)
    (tmp_path / "group.yaml").write_text(manifest("warm", warm))
    (tmp_path / ".gitignore").write_text("group.yaml\n")
    (tmp_path / "server.py").write_text("class Server: ...")
    (tmp_path / "table").write_bytes(table)
    (tmp_path / "link").symlink_to("table")
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "train.py").chmod(0o700)
    command = ("--", "./train.py", "-f", "$(a b)")
    printed = plugin("submit", "job", "-f", "group.yaml", "--role=worker", *command)
    assert f"kubectl collective logs job -f -n {job.namespace}" in printed
    files = [".gitignore", "link", "server.py", "table", "train.py", "written"]
    expected = f"rank 0] found {hashlib.sha256(table).hexdigest()} {files} ['-f', '$(a b)']"

    first = job.wait_ready()
    wait_for(lambda: expected in plugin("logs", "job"), "the first attempt's line")
    job.kubectl("delete", "pods", "--all", "--wait=false")
    second = job.wait_ready(after_epoch=first.epoch, timeout=240)
    assert second.coordinator.pod != first.coordinator.pod
    assert second.workers[0].pods != first.workers[0].pods
    wait_for(lambda: expected in plugin("logs", "job"), "the second attempt's line")
    job.delete()
    wait_until_nothing_is_left(job)


@pytest.mark.slow
def test_cpu_pods_get_the_code_and_come_and_go_under_the_ranks(job, plugin, tmp_path):
    data_example.copy_to(tmp_path)
    spec = yaml.safe_load((tmp_path / "group.yaml").read_text())["spec"] | {"head": HEAD}
    spec["workers"][0]["template"] = spec["cpuPods"]["template"] = locked("worker")
    spec["cpuPods"] |= {"replicas": 1, "resources": {"requests": {"cpu": "100m"}}}
    (tmp_path / "group.yaml").write_text(manifest("data", spec))
    then_wait = ["sh", "-c", '"$@" && echo trained && exec sleep inf', "-", *data_example.COMMAND]
    plugin("submit", "job", "-f", "group.yaml", "--", *then_wait)

    def check_training(status):
        def trained():
            lines = []
            for pod in status.workers[0].pods:
                attempt = logs(job, pod.name).rpartition("[kubecollective]")[2]
                lines += re.findall(r"^\[rank (\d+)\] (.*)$", attempt, re.MULTILINE)
            assert job.status.restarts == 0, job.status.last_failure
            return sum(text == "trained" for _, text in lines) == data_example.RANKS and lines

        data_example.check(wait_for(trained, "the training", 120, 2))

    def cpu_pods():
        return job.kubectl("get", "pods", "-l=ray.io/group=cpu-pods", "-o=name").split()

    before = job.wait_ready(timeout=240)
    check_training(before)

    (first,) = cpu_pods()
    assert "disruption budget" in evict(job, before.workers[0].pods[0].name, check=False)
    evict(job, first.removeprefix("pod/"))
    job.patch({"cpuPods": {"replicas": 2}})
    wait_for(lambda: first not in cpu_pods(), "the evicted pod to go")
    job.wait(lambda status: status.cpu_pods.ready == 2, "two new CPU pods")
    assert "CPU pods: 2/2 ready." in plugin("status", "job")
    job.patch({"cpuPods": {"replicas": 1}})
    wait_for(lambda: len(cpu_pods()) == 1, "one CPU pod to go")
    after = job.status
    assert (after.phase, after.workers, after.last_failure) == ("Ready", before.workers, None)

    # Ray Data keeps actors of its own beside rank 0, and the next attempt must do without them.
    job.kubectl("delete", "pod", before.workers[0].pods[0].name, "--wait=false")
    check_training(job.wait_ready(after_epoch=before.epoch))
