"""Jobs in pods: unchanged torchrun scripts, and how jobs end. tests/local has their restarts."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import kubecollective as kc
from hack import paths
from hack.groups import on_each_node
from hack.waiting import wait_for
from tests.e2e.inspection import evict, logs, reason
from tests.plugin_processes import Plugin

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
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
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
    assert status.last_failure is None, status.last_failure.model_dump_json()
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


def test_a_job_is_not_evicted_until_it_fails_and_its_log_tail_outlives_its_pod(
    apply, namespace, tmp_path
):
    script = "until [ -e /tmp/fail ]; do sleep 0.1; done; echo last line; exit 3"
    spec = {"workers": [{"command": ["sh", "-c", script]}], "recovery": {"maxRestarts": 0}}
    group = apply("job", spec | {"releaseAfterFinishedSeconds": 600})
    with contextlib.closing(Plugin(["kubectl", "collective", "-n", namespace], tmp_path)) as plugin:
        follower = plugin.start("logs", "job", "-f")
        waiter = plugin.start("wait", "job", "--for=Succeeded")
        (pod,) = (pod.name for pod in group.wait_ready().workers[0].pods)
        assert "disruption budget" in evict(group, pod, check=False)

        group.exec(pod, "touch", "/tmp/fail")
        assert "| last line" in "".join(waiter.communicate(timeout=60))
        assert waiter.returncode == 1
        assert "[rank 0] last line" in follower.communicate(timeout=60)[0]
        wait_for(lambda: not group.kubectl("get", "pdb", "-o=name"), "the budget's deletion")
        assert [found["metadata"]["name"] for found in group.pods("worker")] == [pod]

        group.apply(spec)
        group.wait(lambda s: reason(s, "TornDown") == "TornDown", "the pods' release")
        assert "| last line" in plugin("wait", "job", "--for=Succeeded", code=1)
        assert "rank 0" in plugin("status", "job").partition("Last failure")[2]
        assert "[rank 0] last line" in plugin("logs", "job", "-f")
    with pytest.raises(kc.GroupUnavailable, match="group job has failed"):
        kc.connect("job", namespace)
