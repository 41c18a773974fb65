"""The shared group: examples/actor, with a pod on each of two nodes."""

import json
import subprocess

import pytest
import yaml

import kubecollective as kc
from hack import paths
from hack.groups import on_each_node


@pytest.fixture(scope="package")
def home(new_namespace):
    with new_namespace() as name:
        yield name


@pytest.fixture(scope="package")
def first_wait(cluster, home):
    """Creates the group. Returns the run of `kubectl collective wait` that saw it start."""
    rendered = cluster.kubectl("kustomize", str(paths.ROOT / "examples/actor"))
    objects = {each["kind"]: each for each in yaml.safe_load_all(rendered)}
    spec = objects["CollectiveGroup"]["spec"]
    spec["workers"] = list(map(on_each_node, spec["workers"]))
    cluster.kubectl("apply", "-n", home, "-f-", input="".join(map(json.dumps, objects.values())))
    command = ["kubectl", "collective", "-n", home, "wait", "tally", "--timeout=3m"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.fixture
def group(home, first_wait):
    with kc.connect("tally", home, timeout=60) as client:
        yield client
