"""The shared group: three ranks on Gloo, each with the actor of examples/actor."""

import pytest

import kubecollective as kc
from hack import paths


@pytest.fixture(scope="package")
def local_group():
    """`kc.connect()` and the plugin find it, also in a process that a test starts."""
    spec = {
        "env": [{"name": "PYTHONPATH", "value": str(paths.ROOT / "examples/actor")}],
        "workers": [{"ranksPerPod": 3, "actor": "tally:Tally"}],
    }
    with kc.local(spec, name="warm") as group, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECOLLECTIVE_LOCAL", str(group.folder))
        yield group


@pytest.fixture
def group(local_group):
    """A new client. `local_group`'s own next call raises if an earlier test has reset the ranks."""
    with kc.connect(output=None) as client:
        yield client
