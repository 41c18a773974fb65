"""A job's breakpoint outlasts the timeouts for hangs, and hides no real hang."""

import os
import subprocess
import time

import pytest

import kubecollective as kc
from hack.waiting import wait_for

pytestmark = pytest.mark.slow

SECONDS = 2
SCRIPT = f"""
import datetime, os, torch, torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds={SECONDS}))
os.environ["SET_BY_SCRIPT"] = "yes"
total = torch.ones(1)
if dist.get_rank() == 1:
    breakpoint()
dist.all_reduce(total, group=group)
print("total", total.item())
"""


def test_a_job_waits_at_its_breakpoint_until_someone_attaches(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    recovery = {"hangTimeoutSeconds": 2 * SECONDS, "stallTimeoutSeconds": 30, "maxRestarts": 0}
    spec = {"workers": [{"ranksPerPod": 2, "command": ["python", "train.py"]}]}
    lines = []
    with kc.local(spec | {"recovery": recovery}, output=lambda _, line: lines.append(line)) as job:

        def plugin(command, *arguments, typed=""):
            words = ["kubectl-collective", command, job.name, "-r", "1", *arguments]
            environment = os.environ | {"KUBECOLLECTIVE_LOCAL": str(job.folder)}
            return subprocess.check_output(words, input=typed, env=environment, text=True)

        hint = f"kubectl collective debug {job.name} -r 1"
        wait_for(lambda: any(hint in line for line in lines), "the rank's notice", 120)
        outlasted = time.monotonic() + 3.5 * SECONDS
        shown = plugin("exec", "--", "sh", "-c", "echo $RANK $SET_BY_SCRIPT; pwd")
        assert shown == f"1 yes\n{tmp_path}\n"
        stall = wait_for(lambda: (now := job.status().progress) and now.stall, "the status")
        assert hint in stall.message
        wait_for(lambda: time.monotonic() > outlasted, "the timeouts to have passed")
        assert "[rank 1] (Pdb) " in plugin("debug", typed="total += 40\nc\n")
        job.wait("Succeeded", timeout=60)
        wait_for(lambda: lines.count("total 42.0\n") == 2, "both ranks' results")


def failed(tmp_path, monkeypatch, script, spec):
    (tmp_path / "train.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    workers = [{"ranksPerPod": 2, "command": ["python", "train.py"]}]
    with kc.local({"workers": workers} | spec) as job:
        return wait_for(lambda: (now := job.status()).phase == "Failed" and now, "a failure", 120)


def test_a_forgotten_breakpoint_ends_with_run_seconds(tmp_path, monkeypatch):
    status = failed(tmp_path, monkeypatch, "breakpoint()", {"timeouts": {"runSeconds": 5}})
    assert "DeadlineExceeded" in [condition.reason for condition in status.conditions]
    assert status.restarts == 0


def test_a_hang_in_a_thread_ends_though_another_group_makes_progress(tmp_path, monkeypatch):
    script = f"""
import datetime, threading, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
side = dist.new_group(timeout=datetime.timedelta(seconds={SECONDS}))
if dist.get_rank() == 2:
    breakpoint()
if dist.get_rank() == 0:
    threading.Thread(target=dist.barrier, args=(side,)).start()
while True:
    dist.barrier()
    time.sleep(0.01 * dist.get_rank())
"""
    recovery = {"hangTimeoutSeconds": 2 * SECONDS, "maxRestarts": 0}
    failure = failed(tmp_path, monkeypatch, script, {"recovery": recovery}).last_failure
    assert (failure.reason, failure.rank) == ("Hang", 1)
