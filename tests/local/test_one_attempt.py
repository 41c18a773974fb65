"""Whichever of our processes dies, no attempt of a job starts before the last one has stopped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.local_groups import RECOVERY, processes, send_signal

SCRIPT = str(Path(__file__).with_name("lone_job.py"))
#: From a job's script upwards.
ANCESTORS = ("subreaper", "agent", "raylet", "ray start", "reaper", "entry", "container")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("job"))
        yield folder


@pytest.fixture(scope="module")
def group(folder):
    spec = {
        "workers": [{"replicas": 2, "command": ["python", SCRIPT]}],
        "recovery": RECOVERY | {"healthyAfterSeconds": 1},
        "timeouts": {"teardownSeconds": 4},
    }
    with kc.local(spec, timeout=240, output=None) as group:
        yield group


def running(folder):
    """The pids of the scripts and daemons that run, in rank order."""
    files = sorted(folder.glob("pids-*"), key=lambda file: file.name[-1])
    pids = (int(pid) for file in files for pid in file.read_text().split())
    return [pid for pid in pids if not procfs.gone(pid)]


def whole_attempt(group, folder, without=()):
    def found():
        pids = running(folder)
        whole = len(pids) == 4 and set(pids).isdisjoint(without)
        return (whole or (folder / "overlap").exists()) and group.status().phase == "Ready" and pids

    return wait_for(found, "a whole attempt to run", 240, 0.05)


def find(kind, group, script):
    if kind in ANCESTORS:
        for _ in range(ANCESTORS.index(kind) + 1):
            script = procfs.parent(script)
        return script
    titles = processes(group.folder)
    return max(pid for pid, title in titles.items() if kind in title)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "signal", "reason"),
    [
        ("subreaper", "KILL", "AgentLost"),
        ("agent", "KILL", "AgentLost"),
        ("entry.py coordinator", "KILL", "CoordinatorRestarted"),
        slow("raylet", "KILL", "ContainerCrashed"),
        slow("ray start", "KILL", "ContainerCrashed"),
        slow("reaper", "KILL", "ContainerCrashed"),
        slow("entry", "KILL", "ContainerCrashed"),
        slow("container", "KILL", "ContainerCrashed"),
        slow("gcs_server --", "KILL", "HeadCrashed"),
        slow("agent", "STOP", "PodUnreachable"),
    ],
)
def test_the_next_attempt_waits_for_the_last(group, folder, kind, signal, reason):
    old = whole_attempt(group, folder)
    before = group.status().last_failure
    send_signal(signal, find(kind, group, script=old[2]))
    whole_attempt(group, folder, without=old)
    assert not (folder / "overlap").exists(), (folder / "overlap").read_text()
    failure = wait_for(lambda: (new := group.status().last_failure) != before and new, "the cause")
    assert (failure.reason, failure.rank) == (reason, None)


def test_the_script_notices_an_attempt_that_still_runs(tmp_path):
    (tmp_path / "pids-1-0").write_text(str(os.getpid()))
    environment = os.environ | {"MASTER_PORT": "2", "RANK": "1"}
    with subprocess.Popen([sys.executable, SCRIPT], cwd=tmp_path, env=environment):
        send_signal("KILL", *wait_for(lambda: running(tmp_path)[1:], "the script to start"))
    assert (tmp_path / "overlap").exists()
