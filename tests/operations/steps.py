"""Set-up steps and queries that several of these tests share."""

from hack.waiting import wait_for

SMALL = {"workers": [{"replicas": 2, "ranksPerPod": 2}], "timeouts": {"teardownSeconds": 5}}


def form(simulation, namespace, *names, spec=SMALL):
    simulation.create(namespace, spec, *names)
    simulation.wait_for_phase("Ready", namespace, *names)


def pod_uids(simulation, namespace):
    pods = simulation.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
    return {pod["metadata"]["uid"] for pod in pods}


def writes(simulation):
    """The operators' writes so far, but for the Lease."""
    return {kind: count for kind, count in simulation.plane.writes().items() if kind != "leases"}


def wait_for_ready_event(simulation, namespace):
    """That Event is the last thing that the operator writes for a group that forms."""
    events = f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason%3DReady"
    wait_for(lambda: simulation.call("GET", events)["items"], "the Ready Event")


def wait_for_takeover(replica):
    """A new leader reconciles its one group before the coordinator has answered, and after."""
    wait_for(lambda: replica.metric("reconcile_seconds_count") >= 2, "the new leader's work")
