"""A job in pods saves its work however it is stopped, and none of its output is lost."""

import contextlib
import re

import pytest

from hack.groups import on_each_node
from hack.waiting import wait_for
from tests.e2e.inspection import pids
from tests.plugin_processes import Plugin

#: Saving takes longer than all of the teardown may, and needs the data loader and the other rank.
SAVING = """
import signal, time, torch
torch.distributed.init_process_group("gloo")
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print("training")
while not stopping:
    next(batches)
    time.sleep(0.1)
for _ in range(12):
    torch.distributed.all_reduce(next(batches))
    time.sleep(1)
print("saved")
"""
FLOOD = "for _ in range(2000): print(('z' * 99 + '\\n') * 1000, end='')"
STOPS = {
    "a pod is deleted": lambda group, pod: group.kubectl("delete", "pod", pod, "--wait=false"),
    "suspension": lambda group, _: group.patch({"suspend": True}),
    "deletion": lambda group, _: group.delete(),
}


@pytest.mark.parametrize(
    "stop",
    [pytest.param(stop, marks=[pytest.mark.slow] * bool(i)) for i, stop in enumerate(STOPS)],
)
def test_every_rank_saves_in_the_templates_grace_period(apply, namespace, tmp_path, stop):
    role = on_each_node({"replicas": 2, "command": ["python", "-c", SAVING]})
    role["template"]["spec"]["terminationGracePeriodSeconds"] = 90
    group = apply("saving", {"workers": [role], "timeouts": {"teardownSeconds": 10}})
    pods = [pod.name for pod in group.wait_ready().workers[0].pods]
    with contextlib.closing(Plugin(["kubectl", "-n", namespace, "logs", "-f"], tmp_path)) as follow:
        outputs = [follow.start(pod, "-c", "worker").stdout for pod in pods]
        for rank, output in enumerate(outputs):
            assert f"[rank {rank}] training\n" in output
        STOPS[stop](group, pods[1])
        for rank, output in enumerate(outputs):
            assert f"[rank {rank}] saved\n" in output
    assert group.status.restarts == 0


@pytest.mark.slow
def test_a_job_that_prints_200_megabytes_runs_once_and_all_of_it_reaches_the_log(apply):
    spec = {
        "workers": [{"replicas": 2, "command": ["python", "-c", FLOOD]}],
        "recovery": {"maxRestarts": 0},
        "releaseAfterFinishedSeconds": 600,
    }
    group = apply("flood", spec)
    status = group.wait(lambda s: s.completion_time, "the job's end", timeout=240)
    assert (status.phase, status.last_failure) == ("Succeeded", None)

    def copied(pod):
        """The bytes that its agent has written. The kubelet keeps only the last 10 MiB of a log."""
        (agent,) = pids(group, pod, "ray::Agent")
        return int(re.search(r"wchar: (\d+)", group.exec(pod, "cat", f"/proc/{agent}/io"))[1])

    pods = [pod.name for pod in status.workers[0].pods]
    size = 2_000_000 * len("[rank 0] " + "z" * 99 + "\n")
    wait_for(lambda: min(map(copied, pods)) >= size, "all output to be copied", 150, 1)
