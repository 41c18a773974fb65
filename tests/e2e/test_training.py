"""What Kubernetes shows of a job's training, and what is left when its pods are gone."""

import contextlib
import json

from hack.waiting import wait_for
from tests.e2e.inspection import reason
from tests.plugin_processes import Plugin

#: Rank 1 fails in the first attempt, at step 30. The second resumes from step 20.
SCRIPT = """
import os, sys, time, kubecollective as kc
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
print("secret words of attempt", attempt)
for step in range(1 + 20 * attempt, 31 + 20 * attempt):
    time.sleep(0.05)
    kc.step(step)
if attempt == 0:
    time.sleep(1 if rank else 600)
    sys.exit("it went wrong")
while not os.path.exists("/tmp/finish"):
    time.sleep(0.1)
"""


def test_a_jobs_steps_attempts_and_output_outlive_its_pods(apply, cluster, namespace, tmp_path):
    group = apply("job", {"workers": [{"ranksPerPod": 2, "command": ["python", "-c", SCRIPT]}]})
    status = group.wait(lambda s: s.failures and s.failures[0].lost_seconds, "the failure's cost")
    assert status.failures[0].lost_seconds > 1 + 10 * 0.05
    with contextlib.closing(Plugin(["kubectl", "collective", "-n", namespace], tmp_path)) as plugin:
        wait_for(lambda: "Step 50," in plugin("top", "job"), "the last step in top")
        out, headings = plugin.start("logs", "job").communicate(timeout=60)
        assert "[rank 1] it went wrong" in out
        assert [line[:14] for line in headings.splitlines()] == ["--- attempt 1 ", "--- attempt 2 "]

        group.exec(status.workers[0].pods[0].name, "touch", "/tmp/finish")
        status = group.wait(lambda s: reason(s, "TornDown") == "TornDown", "the pods' release")
        assert plugin("logs", "job").splitlines() == [
            "[rank 1] secret words of attempt 0",
            "[rank 1] it went wrong",
            "[rank 0] secret words of attempt 0",
            "[rank 0] secret words of attempt 1",
            "[rank 1] secret words of attempt 1",
        ]
        assert len(plugin("logs", "job", "-r1", "--tail=1").splitlines()) == 2
        assert "20 to 50" in plugin("history", "job")
        assert plugin("list").splitlines()[1].split()[:4] == ["job", "Succeeded", "0/2", "50"]
    columns, values = (line.split() for line in group.kubectl("get", "cg").splitlines())
    shown = dict(zip(columns, values, strict=False))
    assert (shown["STEP"], shown["GOODPUT%"]) == ("50", str(status.progress.goodput_percent))

    assert "attempt 1" not in group.kubectl("get", "cg,events,configmaps", "-o=json")
    group.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer")
    secrets = [log.secret for log in status.history.saved_logs]
    assert "Forbidden" in group.kubectl("get", "secret", secrets[0], "--as=viewer", check=False)
    stored = json.loads(group.kubectl("get", "secrets", *secrets, "-o=json"))["items"]
    assert len(stored) == 2
    group.delete()
    wait_for(lambda: not group.kubectl("get", "secrets", "-o=name"), "the Secrets' deletion")
