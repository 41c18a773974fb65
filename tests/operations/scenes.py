"""What several of these tests need to set up, or to look at."""

from hack.waiting import wait_for

SMALL = {"workers": [{"replicas": 2, "ranksPerPod": 2}], "timeouts": {"teardownSeconds": 5}}


def form(world, namespace, *names, spec=SMALL):
    world.create(namespace, spec, *names)
    world.wait_for_phase("Ready", namespace, *names)


def pod_uids(world, namespace):
    pods = world.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
    return {pod["metadata"]["uid"] for pod in pods}


def writes(world):
    """The operators' writes so far, but for the Lease."""
    return {kind: count for kind, count in world.plane.writes().items() if kind != "leases"}


def wait_for_ready_event(world, namespace):
    """That Event is the last thing that the operator writes for a group that forms."""
    events = f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason%3DReady"
    wait_for(lambda: world.call("GET", events)["items"], "the Ready Event")


def wait_for_takeover(replica):
    """It looks at its one group before the coordinator has answered, and again after."""
    wait_for(lambda: replica.metric("reconcile_seconds_count") >= 2, "the new leader's work")
