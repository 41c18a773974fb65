"""Files in groups of their own: a job's, and one that is suspended when idle."""

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective.client import transfers
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.tunnels import open_tunnel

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
        later = CoordinatorClient(group._coordinator.locator)
        assert transfers.download(later, "", "answer", tmp_path).files == 1
    assert (tmp_path / "answer").read_text() == "hello"


def test_an_open_tunnel_is_use_and_a_transfer_wakes_an_idle_group(tmp_path):
    def is_suspended():
        return group.status().phase == "Suspended"

    with kc.local({"workers": [{}], "idleSuspendSeconds": 3}) as group:
        with open_tunnel(group._coordinator, "", 0, "echo", {}), pytest.raises(TimeoutError):
            wait_for(is_suspended, "a suspension", timeout=8)
        wait_for(is_suspended, "the suspension")
        assert group.upload(__file__, to=tmp_path).files == 1
