"""Real groups under the real Kueue. Run: make test-kueue"""

import json

import pytest

from hack.cluster import kueue
from hack.waiting import wait_for
from tests.e2e.conftest import applier

QUEUE = {"kueue.x-k8s.io/queue-name": "team"}
SLOT = "ephemeral-storage"
#: A worker asks for one slot, and the quota is one.
SPEC = {
    "workers": [{"replicas": 1, "ranksPerPod": 1, "resources": {"requests": {SLOT: "1Mi"}}}],
    "recovery": {"maxRestarts": 0, "standby": False},
}


def queues(namespace):
    quotas = {"cpu": "100", "memory": "1Ti", SLOT: "1Mi"}
    resources = [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]
    shared = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [
            {"coveredResources": list(quotas), "flavors": [{"name": "any", "resources": resources}]}
        ],
    }
    flavor = {"nodeLabels": {"kubernetes.io/os": "linux"}}
    return "".join(
        json.dumps({"apiVersion": kueue.API_VERSION, "kind": kind, "metadata": metadata} | rest)
        for kind, metadata, rest in (
            ("ResourceFlavor", {"name": "any"}, {"spec": flavor}),
            ("WorkloadPriorityClass", {"name": "urgent"}, {"value": 100}),
            ("ClusterQueue", {"name": "shared"}, {"spec": shared}),
            (
                "LocalQueue",
                {"name": "team", "namespace": namespace},
                {"spec": {"clusterQueue": "shared"}},
            ),
        )
    )


@pytest.fixture(scope="module")
def namespace(local_cluster):
    kubectl = local_cluster.kubectl
    with local_cluster.namespace("kueue") as namespace, kueue.installed(local_cluster, namespace):
        objects = queues(namespace)
        unanswered = "failed calling webhook"
        wait_for(
            lambda: unanswered not in kubectl("apply", "-f-", input=objects, check=False),
            "Kueue's webhooks",
        )
        kubectl("wait", "--for=condition=Active", "clusterqueue/shared")
        try:
            yield namespace
        finally:  # while Kueue is still there to release its finalizers
            kubectl("delete", "collectivegroups,workloads", "--all", "-n", namespace)
            kubectl("delete", "-f-", "--timeout=60s", input=objects)


@pytest.fixture
def apply(local_cluster, namespace):
    with applier(local_cluster, namespace) as function:
        yield function
    local_cluster.kubectl("delete", "collectivegroups,workloads", "--all", "-n", namespace)


def is_queued(status):
    ready = status.condition("Ready")
    return ready and ready.reason == "Queued"


def test_two_groups_share_a_quota_that_fits_one(apply):
    first = apply("first", SPEC, labels=QUEUE)
    first.wait_ready()
    cluster = first.kubectl("get", "raycluster", "first", "-o=jsonpath={.metadata.uid}")
    for pod in first.pods():  # Kueue's own edit of the RayCluster
        assert pod["spec"]["nodeSelector"]["kubernetes.io/os"] == "linux"

    # The second waits, says why, and does not time out.
    second = apply("second", SPEC | {"timeouts": {"provisioningSeconds": 1}}, labels=QUEUE)
    second.wait(
        lambda status: (
            is_queued(status) and f"quota for {SLOT}" in status.condition("Ready").message
        ),
        "Kueue's reason",
    )
    assert not second.pods()

    # An urgent group preempts the first, which has no restart to spend.
    urgent = apply("urgent", SPEC, labels=QUEUE | {"kueue.x-k8s.io/priority-class": "urgent"})
    first.wait(is_queued, "the preemption")
    urgent.wait(lambda status: status.condition("Admitted") and not is_queued(status), "admission")
    assert not any(seen.group.status.condition("Stalled") for seen in second.history)

    second.patch({"suspend": True})
    second.wait(lambda status: status.phase == "Suspended", "the second to leave the queue")
    urgent.delete()
    status = first.wait_ready(after_epoch=1)
    assert status.restarts == 0
    assert first.kubectl("get", "raycluster", "first", "-o=jsonpath={.metadata.uid}") == cluster

    second.patch({"suspend": False, "timeouts": None})
    second.wait(is_queued, "the second to queue again")
    first.delete()
    assert second.wait_ready().last_failure is None


def test_an_elastic_role_is_admitted_whole_heals_in_its_quota_and_queues_for_a_new_size(apply):
    half = {"resources": {"requests": {SLOT: "512Ki"}}, "replicas": 2, "minReplicas": 1}
    recovery = SPEC["recovery"] | {"shrinkAfterSeconds": 0}
    group = apply("elastic", {"workers": [half], "recovery": recovery}, labels=QUEUE)

    def ready_with(ranks):
        return group.wait(lambda s: (s.phase, s.world_size) == ("Ready", ranks), f"{ranks} ranks")

    def workload():
        return group.kubectl("get", "workloads", "-o=jsonpath={..metadata.uid}")

    pod, admitted = ready_with(2).workers[0].pods[0].name, workload()
    # An avoided node changes the pods' affinity, which Kueue must not take for a new workload.
    group.patch({"recovery": {"avoidNodeAfterFailures": 1}})
    avoided = json.dumps({"status": {"avoidedNodes": ["elsewhere"]}})
    group.kubectl("patch", "cg", group.name, "--subresource=status", "--type=merge", "-p", avoided)
    wait_for(lambda: "elsewhere" in group.kubectl("get", "raycluster", "-o=json"), "the affinity")
    group.kubectl("delete", "pod", pod, "--wait=false")
    ready_with(1)
    assert (ready_with(2).restarts, workload()) == (0, admitted)

    # The quota is for two pods, so three wait, though one would be enough to run.
    group.kubectl("scale", "cg", group.name, "--replicas=3")
    group.wait(is_queued, "the larger group to queue")
    group.kubectl("scale", "cg", group.name, "--replicas=1")
    assert ready_with(1).last_failure.reason == "PodDeleted" and workload() != admitted
