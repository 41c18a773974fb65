"""A job that stops at a breakpoint outlasts every timeout, and can be reached meanwhile."""

import os
import subprocess
import time

import kubecollective as kc
from hack.waiting import wait_for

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
