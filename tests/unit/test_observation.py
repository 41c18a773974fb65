"""Parsing Kubernetes objects, which lack most of their fields when they are new."""

import pytest

from kubecollective_operator.model.observation import (
    Cause,
    Crash,
    ObservedCluster,
    ObservedContainer,
    ObservedNode,
    ObservedPod,
    StorageEviction,
    coordinator_address,
    find_disruption,
)

OOM = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": "1970-01-01T00:01:00Z"}}
DONE = {"terminated": {"reason": "Completed", "exitCode": 0}}


def stored(status=None, **metadata):
    owners = [{"kind": "RayCluster", "uid": "cluster"}]
    labels = {"kubecollective.io/role": "trainer"}
    metadata = {"name": "p", "uid": "u", "labels": labels, "ownerReferences": owners} | metadata
    return {"metadata": metadata, "spec": {}} | ({"status": status} if status else {})


def pod(status=None, **metadata):
    return ObservedPod.parse(stored(status, **metadata))


def test_a_pod_that_was_just_made_has_only_its_identity():
    assert pod() == ObservedPod("p", "u", "trainer", "cluster")


def test_a_pod_with_our_labels_and_no_raycluster_is_ignored():
    assert pod(ownerReferences=[]) is None


def test_a_pod_is_terminating_once_it_is_deleted_or_has_ended():
    assert pod(deletionTimestamp="2030-01-01T00:00:00Z").terminating
    assert pod({"phase": "Failed"}).terminating
    assert pod({"phase": "Succeeded"}).terminating
    assert not pod({"phase": "Running"}).terminating


def test_a_deleted_pod_knows_when_that_was_and_not_when_its_grace_ends():
    deleted = pod(deletionTimestamp="1970-01-01T00:10:00Z", deletionGracePeriodSeconds=500)
    assert deleted.deleted == 100


@pytest.mark.parametrize(
    ("message", "conditions", "kind"),
    [
        ('Usage of EmptyDir volume "scratch" exceeds the limit "1Mi". ', [], StorageEviction),
        ("Container worker exceeded its local ephemeral storage limit", [], StorageEviction),
        ("The node was low on memory.", [{"type": "DisruptionTarget", "status": "True"}], Cause),
        ("Pod was rejected: The node had condition: [DiskPressure].", [], type(None)),
    ],
)
def test_only_an_eviction_for_the_pods_own_limit_is_its_fault(message, conditions, kind):
    status = {"phase": "Failed", "reason": "Evicted", "message": message, "conditions": conditions}
    assert type(find_disruption(stored(status))) is kind


def test_a_crash_has_its_run_time_and_no_colour_codes():
    more = {"startedAt": "1970-01-01T00:00:15Z", "message": "\x1b[31mRay stopped\x1b[0m"}
    assert Crash.parse(OOM["terminated"] | more) == Crash("OOMKilled", 137, "Ray stopped", 60, 45)


def test_the_schedulers_message_is_kept():
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "m",
    }
    assert pod({"conditions": [condition]}).unschedulable == Cause("Unschedulable", "m")


@pytest.mark.parametrize(
    ("kind", "status", "expected"),
    [
        ("containerStatuses", {"state": OOM}, {"crash": Crash("OOMKilled", 137, "", 60)}),
        (
            "containerStatuses",
            {"state": {"running": {}}, "lastState": OOM},
            {"running": True, "crash": Crash("OOMKilled", 137, "", 60)},
        ),
        ("containerStatuses", {"state": DONE}, {"crash": Crash("Completed", 0)}),
        ("initContainerStatuses", {"state": DONE, "lastState": OOM}, {}),
    ],
    ids=["ended", "restarted", "ended with 0", "an init container that has done its work"],
)
def test_a_container_remembers_how_it_last_ended(kind, status, expected):
    assert pod({kind: [{"name": "c", **status}]}).containers == (
        ObservedContainer("c", **expected),
    )


@pytest.mark.parametrize(("ip", "host"), [("10.0.0.1", "10.0.0.1"), ("fd00::1", "[fd00::1]")])
def test_the_head_has_no_role_and_an_address_in_either_family(ip, host):
    head = pod({"podIP": ip}, labels={"ray.io/node-type": "head"})
    assert (head.role, coordinator_address(head)) == (None, f"{host}:8470")


def test_a_cluster_that_somebody_made_by_hand_has_no_owner():
    made = {"metadata": {"name": "c", "uid": "u"}, "status": {"conditions": None}}
    assert ObservedCluster.parse(made) == ObservedCluster(
        "c", "u", owner_uid="", can_choose_members=False
    )


@pytest.mark.parametrize(("status", "ready"), [("True", True), ("Unknown", False)])
def test_a_node_whose_ready_condition_is_unknown_is_not_ready(status, ready):
    node = {"metadata": {}, "status": {"conditions": [{"type": "Ready", "status": status}]}}
    assert ObservedNode.parse(node).ready is ready
