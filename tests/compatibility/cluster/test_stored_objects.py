"""Today's CRD, on the real API server, prunes nothing from objects that the release wrote."""

import json
from contextlib import contextmanager

import pytest

from hack import paths
from hack.compatibility import breaks, stored_objects
from hack.compatibility.surface import schemas
from hack.waiting import wait_for
from kubecollective.api import GROUP, KIND, PLURAL, VERSION

OBJECTS = stored_objects.load()


@contextmanager
def storing(cluster, api_group):
    """Gives a function that lists what the server would lose of an object.

    Its writes are dry runs, so the operator never changes what they return.
    """

    def send(*arguments, input=None):
        return json.loads(cluster.kubectl(*arguments, f"-n={namespace}", "-o=json", input=input))

    def create(name, spec, *options):
        body = {"apiVersion": f"{api_group}/{VERSION}", "kind": KIND, "metadata": {"name": name}}
        manifest = json.dumps(body | {"spec": spec})
        return send("create", "-f=-", "--validate=false", *options, input=manifest)

    def lost(stored):
        patch = json.dumps([{"op": "add", "path": "/status", "value": stored["status"]}])
        patched = send(
            *("patch", f"{PLURAL}.{api_group}/holder", "--subresource=status", "--type=json"),
            *("--dry-run=server", f"--patch={patch}"),
        )
        created = create("dry", stored["spec"], "--dry-run=server")
        kept = stored | {"spec": created["spec"], "status": patched["status"]}
        return breaks.in_document(stored, kept)

    with cluster.namespace() as namespace:
        create("holder", {"workers": [{}], "suspend": True})  # a status needs an object to be on
        yield lost


@pytest.fixture(scope="module")
def lost(cluster):
    with storing(cluster, GROUP) as function:
        yield function


@pytest.mark.parametrize("name", OBJECTS)
def test_the_server_keeps_the_whole_spec_and_status(lost, name):
    assert lost(OBJECTS[name]) == []


def test_fields_that_a_crd_has_lost_are_reported(cluster):
    crd, api_group = schemas.crd(paths.ROOT), "planted.example.com"
    name = f"{PLURAL}.{api_group}"
    crd["metadata"]["name"], crd["spec"]["group"] = name, api_group
    del crd["spec"]["names"]["shortNames"]
    fields = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    del fields["spec"]["properties"]["recovery"]["properties"]["standby"]
    del fields["status"]["properties"]["lastFailure"]["properties"]["logTail"]
    cluster.kubectl("create", "-f=-", input=json.dumps(crd))
    try:
        wait_for(lambda: name in cluster.kubectl("api-resources", "-o=name"), "the planted CRD")
        with storing(cluster, api_group) as lost:
            assert lost(OBJECTS["failing/Failed"]) == [
                ".spec.recovery.standby: is gone",
                ".status.lastFailure.logTail: is gone",
            ]
    finally:
        cluster.kubectl("delete", "crd", name)
