"""Files in groups of their own: a job's, and one that is suspended when idle."""

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective.client.tunnels import open_tunnel

pytestmark = pytest.mark.slow


def test_a_running_job_finds_an_upload_in_its_working_folder(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    (tmp_path / "question").write_text("hello")
    script = "until cp question $RANK; do sleep 0.1; done; mv $RANK answer; exec sleep 600"
    with kc.local({"workers": [{"replicas": 2, "command": ["sh", "-c", script]}]}) as group:
        assert group.upload(tmp_path / "question").pods == 2
        wait_for((work / "answer").exists, "the job's answer")
        assert group.download("answer", to=tmp_path).files == 1
    assert (tmp_path / "answer").read_text() == "hello"


def test_an_open_tunnel_is_use_and_a_transfer_wakes_an_idle_group(tmp_path):
    def is_suspended():
        return group.status().phase == "Suspended"

    with kc.local({"workers": [{}], "idleSuspendSeconds": 3}) as group:
        with open_tunnel(group._coordinator, "", 0, "echo", {}), pytest.raises(TimeoutError):
            wait_for(is_suspended, "a suspension", timeout=8)
        wait_for(is_suspended, "the suspension")
        assert group.upload(__file__, to=tmp_path).files == 1
