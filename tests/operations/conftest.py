"""One simulation for all these tests. Run: python -m hack.simulation pytest tests/operations"""

import itertools
import json
from contextlib import ExitStack

import pytest

from hack.simulation import downloads, running_simulation
from kubecollective.api import GroupStatus
from tests import status_invariants

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def simulation():
    with running_simulation() as made:
        yield made


@pytest.fixture
def namespace(simulation):
    name = simulation.namespace(f"test{next(_numbers)}")
    yield name
    for (where, _), versions in list(simulation.history.items()):
        if where == name and versions[-1].get("status"):
            status_invariants.check(GroupStatus.model_validate(versions[-1]["status"]))


@pytest.fixture
def start(simulation, namespace):
    """`start(**settings)` gives a ready replica of the operator, for this test's namespace."""
    with ExitStack() as stack:

        def started(**settings):
            settings = {"watch_namespace": namespace} | settings
            replica = stack.enter_context(simulation.operator(**settings))
            replica.wait_until_ready()
            return replica

        yield started


@pytest.fixture(scope="session")
def integrations(simulation):
    """`integrations(object)` raises unless the CRD of Flux, Argo CD or Prometheus takes it."""
    files = [f"--filename={path}" for path in downloads.integration_crds()]
    simulation.cluster.kubectl("create", *files)
    simulation.cluster.kubectl("wait", "--for=condition=Established", *files)

    def validate(manifest):
        anywhere = manifest | {"metadata": manifest["metadata"] | {"namespace": "default"}}
        strictly = ("create", "--dry-run=server", "--validate=strict", "-f-")
        simulation.cluster.kubectl(*strictly, input=json.dumps(anywhere))

    return validate
