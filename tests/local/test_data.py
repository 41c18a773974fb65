"""examples/data on this host: Ray Data, on the CPU pods, feeds the ranks of a job."""

import pytest
import yaml

import kubecollective as kc
from tests import data_example


@pytest.mark.parametrize(
    "lose_a_pod", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["whole", "a pod lost"]
)
def test_each_row_reaches_one_rank_once_in_each_epoch(tmp_path, monkeypatch, lose_a_pod):
    data_example.copy_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    spec, lines = yaml.safe_load((tmp_path / "group.yaml").read_text())["spec"], []
    marker = tmp_path / "lost"
    spec["workers"][0]["command"] = data_example.COMMAND + [str(marker)] * lose_a_pod
    with pytest.warns(UserWarning, match=r"ignored: spec\.cpuPods\.resources$"):
        group = kc.local(spec, output=lambda *line: lines.append(line), timeout=240)
    with group:
        status = group.wait("Succeeded", timeout=240)
    assert (status.restarts, status.last_failure, marker.exists()) == (0, None, lose_a_pod)
    data_example.check(lines)
