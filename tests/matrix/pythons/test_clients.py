"""Clients with other versions of Python, from conda-forge, call a group that has this one."""

import pytest

import kubecollective as kc
from hack import paths
from hack.matrix import environments, legs
from kubecollective_worker.contracts.calls import PYTHON
from tests import other_python


@pytest.fixture(scope="module")
def group():
    spec = {
        "env": [{"name": "PYTHONPATH", "value": str(paths.ROOT / "examples/actor")}],
        "workers": [{"ranksPerPod": 2, "actor": "tally:Tally"}],
    }
    with kc.local(spec) as group:
        yield group


@pytest.mark.parametrize("version", legs.CLIENT_PYTHONS)
def test_a_scripts_functions_classes_and_cells_run(group, version, tmp_path):
    if version.split(".")[:2] == PYTHON.split("."):
        pytest.skip("the group has this version")
    other_python.run_client(group, tmp_path, environments.python(version))
