"""One local group in a bare environment: no numpy, and torch's flight recorder turned off."""

import os
import subprocess

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.local_groups import operator_pid, processes, send_signal

IDLE_SECONDS = 8
AGENT_PIPE = "RAY_enable_pipe_based_agent_to_parent_health_check"


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    work, site = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("import sys; sys.modules['numpy'] = None")
    (work / "tally.py").write_text("class Tally:\n def name(self): return __name__")
    variables = {
        "PYTHONPATH": str(site),
        "TORCH_FR_BUFFER_SIZE": "0",
        AGENT_PIPE: "0",
        "GREETING": "$(KUBECOLLECTIVE_GROUP) $$(HOME) $(UNKNOWN); `id`",
    }
    spec = {
        "env": [
            *({"name": name, "value": value} for name, value in variables.items()),
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
            {"name": "HEADER", "value": "Bearer $(TOKEN)"},
        ],
        "workers": [{"ranksPerPod": 2, "actor": "tally:Tally"}],
        "recovery": {"standby": False},
        "idleSuspendSeconds": IDLE_SECONDS,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        patch.setenv("TOKEN", "$$ecret")
        with pytest.warns(UserWarning, match=r"ignored: spec.env\[4\].valueFrom$") as warned:
            group = kc.local(spec, name="bare")
        assert [warning.filename for warning in warned] == [__file__]
        with pytest.warns(UserWarning, match="ignored"):
            assert kc.local(spec, name="bare").folder == group.folder
        patch.setenv("KUBECOLLECTIVE_LOCAL", str(group.folder))
        with group:
            yield group


def test_variables_are_expanded_as_in_a_pod_and_the_actor_comes_from_the_working_folder(group):
    found = group.rank(0).run(lambda ctx: [os.environ[name] for name in ("GREETING", "HEADER")])
    assert found == ["bare $(HOME) $(UNKNOWN); `id`", "Bearer $$ecret"]
    assert group.call("name") == ["tally"] * 2


def test_the_pipe_without_which_a_raylet_would_end_after_ten_seconds_cannot_be_turned_off(group):
    assert group.rank(0).run(lambda ctx, name: os.environ[name], AGENT_PIPE) == "1"


def test_another_spec_under_the_same_name_is_refused(group):
    with pytest.raises(kc.Error, match="runs with another spec"):
        kc.local({"workers": [{}]}, name="bare")


def test_calls_and_commands_need_no_numpy(group):
    with pytest.raises(kc.RankError, match="numpy"):
        group.run(lambda ctx: __import__("numpy"))
    assert group.run(lambda ctx: kc.all_reduce({"seen": 2})) == [{"seen": 4}] * 2
    printed = subprocess.check_output(["kubectl-collective", "run", "bare", "--", "echo", "hello"])
    assert printed.count(b"hello") == 2


def test_status_says_that_hang_detection_is_off(group):
    assert group.status().workers[0].hang_detection is False
    shown = subprocess.check_output(["kubectl-collective", "status", "bare"], text=True)
    assert "Hang detection is off in worker" in shown


def test_without_the_recorder_a_stray_collective_still_pairs_with_no_later_call(group):
    def add(ctx, value, alone):
        import torch

        total = torch.tensor([value])
        if not alone or ctx.rank == 0:
            torch.distributed.all_reduce(total, async_op=alone)
        return total.item()

    with pytest.raises(kc.RankError, match="rank 1 returned without a collective"):
        group.run(add, 100, True, timeout=60)
    assert group.run(add, 1, False, timeout=60) == [2, 2]


def test_an_idle_group_frees_its_processes_and_another_client_brings_it_back(group):
    wait_for(lambda: group.status().phase == "Suspended", "the suspension")
    assert processes(group.folder) == {}
    with kc.connect() as client:
        assert client.run(lambda ctx: ctx.rank) == [0, 1]
    assert group.status().phase == "Ready"
    with pytest.raises(kc.Error, match="never succeeds"):
        group.wait("Succeeded")


def test_if_its_operator_is_killed_nothing_is_left_and_clients_are_told(group):
    pids = list(processes(group.folder))
    send_signal("KILL", operator_pid(group.folder))
    wait_for(lambda: all(map(procfs.gone, pids)), "the group's processes to end")
    with pytest.raises(kc.GroupUnavailable, match="bare has ended: its operator ended with -9"):
        group.run(lambda ctx: None)
    group.delete()
    assert not group.folder.exists()
    with pytest.raises(kc.GroupUnavailable, match="unset KUBECOLLECTIVE_LOCAL"):
        kc.connect("bare")
