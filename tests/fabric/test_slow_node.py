"""Finding the slow node, in order. It takes three nodes, so these tests have their own cluster."""

import json
import os
import subprocess

import pytest

from hack.cluster import running_cluster
from hack.cluster.choice import Choice
from hack.groups import applied, on_each_node
from tests.e2e.inspection import reason

#: 50 MB/s. An all-reduce is no faster than the slowest link of its ring.
MEGABITS = 400
SPEC = {"workers": [on_each_node({"replicas": 3})], "verification": {"minBusBandwidth": "80M"}}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(Choice(nodes=3, name="fabric")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def group(cluster):
    spec = SPEC | {"suspend": True}
    with cluster.namespace() as namespace, applied(cluster, namespace, "fabric", spec) as group:
        yield group


def plugin(group, *arguments):
    command = ["kubectl", "collective", *arguments, group.name, "-n", group.namespace]
    environment = os.environ | group.cluster.environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)


def check(group):
    ran = plugin(group, "check", "--max-bytes=4096", "-o=json")
    assert ran.stdout, ran.stderr
    found = json.loads(ran.stdout)
    assert ran.returncode == (3 if found["slowNode"] else 0)
    return found


def test_a_group_below_its_least_bandwidth_names_the_node_and_waits_for_a_reset(cluster, group):
    nodes = ("get", "nodes", "-o=jsonpath={..spec} {..metadata.labels}")
    before = cluster.kubectl(*nodes)
    with cluster.throttle("node3", MEGABITS):
        group.patch({"suspend": False})
        status = group.wait(lambda s: reason(s, "Stalled") or s.phase == "Ready", "the result")
    assert reason(status, "Stalled") == "SlowFabric"
    assert "node3 is slow" in status.condition("Ready").message
    assert (status.last_failure.node, status.restarts) == ("node3", 0)
    assert cluster.kubectl(*nodes) == before

    # The link is well again. Had the group tried again by itself, the reset's epoch would be later.
    reset = plugin(group, "reset", "-o=json")
    assert json.loads(reset.stdout or "{}") == {"epoch": status.epoch + 1}, reset.stderr
    assert group.wait_ready().verification.bus_bandwidth >= 80e6


def test_no_node_is_called_slow_in_ten_healthy_runs(group):
    runs = [check(group) for _ in range(10)]
    assert [run["slowNode"] for run in runs] == [None] * 10
    assert [step["bytes"] for step in runs[0]["sweep"]] == [4, 8, 64, 512, 4096]
    for step in runs[0]["sweep"]:
        assert step["busBandwidth"] == round(step["bytes"] / step["seconds"] * 2 * 2 / 3)
    assert [(rank["node"], rank["torch"][0]) for rank in runs[0]["ranks"]] == [
        (node, "2") for node in ("node1", "node2", "node3")
    ]


def test_the_throttled_node_is_named_in_ten_runs_of_ten(cluster, group):
    throttled = [cluster.nodes[run % 3] for run in range(10)]
    named = []
    for node in throttled:
        with cluster.throttle(node, 2 * MEGABITS):
            named.append(check(group)["slowNode"])
    assert named == throttled


def test_the_terminal_shows_the_matrix(cluster, group):
    with cluster.throttle("node2", 2 * MEGABITS):
        lines = plugin(group, "check", "--max-bytes=4096").stdout.splitlines()
    assert next(line.split() for line in lines if line.split()[:1] == ["node1"]) == cluster.nodes
    assert lines[-1].startswith("node2 is slow")
