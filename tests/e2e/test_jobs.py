"""Jobs: unchanged torchrun scripts, their ends, and their failures."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from hack import paths
from hack.groups import on_each_node
from hack.waiting import wait_for
from tests.e2e.inspection import evict, logs, pids, pod_of, reason

EXAMPLE = paths.ROOT / "examples/ddp"
SPEC = yaml.safe_load((EXAMPLE / "group.yaml").read_text())["spec"]
ARGUMENTS = ["$(HOME) $HOME", "a b; `id`", "", "*"]
#: These differ between any two runs, or by design (docs/jobs.md).
OWN_VALUES = {
    "MASTER_ADDR",
    "MASTER_PORT",
    "ROLE_NAME",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
}


@pytest.fixture(scope="module")
def job(cluster, module_namespace, apply_for_module):
    files = (f"--from-file={path}" for path in (Path(__file__).parent / "scripts", EXAMPLE))
    cluster.kubectl("-n", module_namespace, "create", "configmap", "ddp-code", *files)
    return apply_for_module


def role(*command, **fields):
    return on_each_node(SPEC["workers"][0] | {"command": list(command), **fields})


def finished(group):
    return group.wait(lambda s: s.completion_time, "the job's end", timeout=240)


def reports(text):
    found = (json.loads(line) for line in re.findall(r"report (\[.*\])$", text, re.MULTILINE))
    return {int(environment["RANK"]): (arguments, environment) for arguments, environment in found}


def losses(text):
    return re.findall(r"step \d+ loss (\S+)", text)


def test_a_job_sees_what_torchrun_would_show_it_and_runs_once(job):
    spec = SPEC | {"workers": [role("python", "/code/report.py", *ARGUMENTS)]}
    group = job("ddp", spec)
    status = finished(group)
    assert (status.phase, reason(status, "Succeeded"), status.restarts) == ("Succeeded",) * 2 + (0,)
    pods = [pod.name for pod in status.workers[0].pods]
    ours = "".join(logs(group, pod) for pod in pods)
    assert "[rank 3] report" in ours

    def torchrun(node):
        host = status.workers[0].master_address.rpartition(":")[0]
        options = f"--nnodes=2 --nproc-per-node=2 --max-restarts=3 --node-rank={node}"
        command = ["torchrun", *options.split(), f"--master-addr={host}", "/code/report.py"]
        return group.exec(pods[node], *command)

    with ThreadPoolExecutor() as pool:
        theirs = "".join(pool.map(torchrun, range(2)))
    assert len(losses(ours)) == 10
    assert losses(ours) == losses(theirs)
    plain = {line.partition("=")[0] for line in group.exec(pods[0], "env").splitlines()}
    assert sorted(reports(theirs)) == [0, 1, 2, 3]
    for rank, (_, wanted) in reports(theirs).items():
        arguments, given = reports(ours)[rank]
        added = wanted.keys() - plain
        assert arguments == ARGUMENTS
        assert added >= OWN_VALUES
        assert added <= given.keys()
        assert {n: given[n] for n in added - OWN_VALUES} == {
            n: wanted[n] for n in added - OWN_VALUES
        }

    group.apply(spec | {"releaseAfterFinishedSeconds": 0})
    released = group.wait(lambda s: reason(s, "TornDown") == "TornDown", "the pods' release")
    assert (released.phase, released.epoch) == ("Succeeded", status.epoch)
    assert group.kubectl("get", "pods,rayclusters", "-o=name") == ""


@pytest.mark.slow
def test_fsdp_accelerate_and_lightning_train_across_two_nodes(job):
    roles = [
        role("python", f"/code/with_{name}.py", role=name, ranksPerPod=1)
        for name in ("fsdp", "accelerate", "lightning")
    ]
    group = job("frameworks", SPEC | {"workers": roles, "recovery": {"maxRestarts": 0}})
    status = finished(group)
    assert status.phase == "Succeeded", status.last_failure
    for found in status.workers:
        for pod in found.pods:  # The gradient is the mean of the two ranks' inputs, 1 and 2.
            assert f"[rank {pod.first_rank}] result 2 1.5" in logs(group, pod.name), found.role
    group.delete()
    group.wait_gone()


def test_a_job_restarts_in_place_names_its_culprit_and_stops_gently(job):
    def order(rank, what):
        pod = pod_of(group, rank).name
        group.exec(pod, "sh", "-c", 'echo "$1" >/tmp/order', "-", what)

    def restarted(count):
        group.wait(lambda s: s.phase == "Ready" and s.restarts == count, f"restart {count}")
        for pod in pods:
            line = f"restart {count} total 3"
            wait_for(lambda pod=pod, line=line: line in logs(group, pod), line)
            assert len(pids(group, pod, "sleep 98765")) == 1
            assert pids(group, pod, "ray::Rank") == []
        return group.status.last_failure

    worker = role("sh", "-c", "python /code/faulty.py; exit $?", ranksPerPod=1)
    recovery = {"failOnExitCodes": [42], "hangTimeoutSeconds": 5}
    group = job("faulty", SPEC | {"workers": [worker], "recovery": recovery})
    pods = [pod.name for pod in group.wait_ready().workers[0].pods]
    restarted(0)
    assert "disruption budget" in evict(group, pods[0], check=False)

    order(1, "7")
    failure = restarted(1)
    assert (failure.reason, failure.rank, failure.exit_code) == ("NonZeroExit", 1, 7)
    assert (failure.pod, failure.log_tail.splitlines()[-1]) == (pods[1], "giving up")

    order(0, "hang")
    failure = restarted(2)
    assert (failure.reason, failure.rank) == ("Hang", 0)
    assert re.search(r"rank 0 at /code/faulty.py:\d+ in dawdle", failure.message)

    order(0, "linger")
    wait_for(lambda: "lingering" in logs(group, pods[0]), "rank 0 to await SIGTERM", interval=0.05)
    send = pids(group, pods[1], "python /code/faulty.py")
    group.exec(pods[1], "bash", "-c", 'kill -KILL "$1"', "-", *send)
    restarted(3)
    assert "[rank 0] saved a checkpoint" in logs(group, pods[0])

    order(1, "42")
    status = finished(group)
    assert (status.phase, reason(status, "Stalled")) == ("Failed", "FatalExitCode")
    assert status.condition("Succeeded").status == "False"
    assert [pod.name for pod in status.workers[0].pods] == pods
    for pod in pods:
        wait_for(lambda pod=pod: not pids(group, pod, "sleep|python /code"), "the job's end")
    wait_for(lambda: not group.kubectl("get", "pdb", "-o=name"), "the budget to let go")
