"""Files in groups of their own: a job's, and one that is suspended when idle."""

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective.client.tunnels import open_tunnel
from tests.local.shared_group.test_files import plugin

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("code", "phase"), [(0, "Succeeded"), (1, "Failed")])
def test_a_job_finds_an_upload_and_its_kept_pods_have_its_results(
    tmp_path, monkeypatch, code, phase
):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    (tmp_path / "question").write_text("hello")
    script = f"until cp question $RANK; do sleep 0.1; done; mv $RANK answer; exit {code}"
    spec = {
        "workers": [{"replicas": 2, "command": ["sh", "-c", script]}],
        "recovery": {"maxRestarts": 0},
        "releaseAfterFinishedSeconds": 600,
    }
    with kc.local(spec) as group:
        assert group.upload(tmp_path / "question").pods == 2
        wait_for(lambda: group.status().phase == phase, "the job's end")
        monkeypatch.setenv("KUBECOLLECTIVE_LOCAL", str(group.folder))
        done = plugin("cp", f"{group.name}:answer", ".", cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "answer").read_text() == "hello"


def test_an_open_tunnel_is_use_and_a_transfer_wakes_an_idle_group(tmp_path, monkeypatch):
    def is_suspended():
        return group.status().phase == "Suspended"

    with kc.local({"workers": [{}], "idleSuspendSeconds": 3}) as group:
        waiting = open_tunnel(
            group._coordinator, "", 0, "read_files", {"path": ".", "folder_id": ""}
        )
        with waiting, pytest.raises(TimeoutError):
            wait_for(is_suspended, "a suspension", timeout=8)
        wait_for(is_suspended, "the suspension")
        monkeypatch.setenv("KUBECOLLECTIVE_LOCAL", str(group.folder))
        done = plugin("cp", __file__, f"{group.name}:{tmp_path}", cwd=tmp_path)
        assert done.stderr.startswith(f"Waiting for {group.name}: Suspended")
        assert done.stdout.startswith("Copied 1 file")
