"""The operator rides out trouble with the API server, and with its groups."""

import http.client
import json
import re
import time
from contextlib import contextmanager

from hack.cluster import chart
from hack.cluster.layout import API_PORT
from hack.simulation.world import groups
from hack.waiting import wait_for
from tests.operations.scenes import SMALL, form, pod_uids

FLOW_CONTROL = "flowcontrol.apiserver.k8s.io/v1"


def reasons(world, namespace, name):
    statuses = (version.get("status", {}) for version in world.history[namespace, name])
    return {found["reason"] for status in statuses for found in status.get("conditions", [])}


@contextmanager
def secrets_throttled(world):
    """The API server's own flow control refuses all the operator's requests for Secrets."""
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0}
    level = {"type": "Limited", "limited": limited | {"limitResponse": {"type": "Reject"}}}
    account = {"namespace": chart.NAMESPACE, "name": chart.RELEASE}
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": account}],
        "resourceRules": [
            {"verbs": ["*"], "apiGroups": ["*"], "namespaces": ["*"], "resources": ["secrets"]}
        ],
    }
    flow = {"priorityLevelConfiguration": {"name": "none"}, "rules": [rule]}
    objects = "".join(
        json.dumps({"apiVersion": FLOW_CONTROL, "kind": kind, "metadata": {"name": "none"}} | spec)
        for kind, spec in (
            ("PriorityLevelConfiguration", {"spec": level}),
            ("FlowSchema", {"spec": flow}),
        )
    )
    hog = http.client.HTTPSConnection("127.0.0.1", API_PORT, context=world.plane.trust)
    world.cluster.kubectl("create", "-f-", input=objects)
    try:
        world.cluster.kubectl("wait", "--for=condition=Dangling=False", "flowschema/none")
        # Even a level with no share serves one request at a time. This one never ends.
        hog.putrequest("POST", "/api/v1/namespaces/default/secrets")
        hog.putheader("Authorization", f"Bearer {world.plane.admin_token}")
        hog.putheader(
            "Impersonate-User", "system:serviceaccount:{namespace}:{name}".format(**account)
        )
        hog.putheader("Content-Type", "application/json")
        hog.putheader("Content-Length", "100")
        hog.endheaders()
        yield
    finally:
        hog.close()
        world.cluster.kubectl("delete", "-f-", input=objects)


def test_when_it_is_throttled_it_waits_as_told_and_blames_no_group(world, namespace, start):
    operator = start()
    with secrets_throttled(world):
        world.create(namespace, SMALL, "patient")
        wait_for(lambda: operator.metric("api_requests_total", code="429"), "a refusal")
        began, refused = time.monotonic(), operator.metric("api_requests_total", code="429")
        wait_for(lambda: operator.metric("api_requests_total", code="429") >= refused + 3, "more")
        assert time.monotonic() - began > 2  # Retry-After is a second or more
        assert operator.metric("leader")
    world.wait_for_phase("Ready", namespace, "patient")
    assert "CreationRefused" not in reasons(world, namespace, "patient")


def test_watches_that_silently_stall_are_opened_again(world, namespace, start):
    operator = start(relayed=True, watch_seconds=2, lease_seconds=6)
    world.relay.stall()
    form(world, namespace, "unseen")
    operator.wait_until_ready()


def test_the_probes_fail_when_the_api_server_answers_and_a_watch_does_not(world, namespace, start):
    operator = start(watch_seconds=1)
    role = f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{chart.RELEASE}"
    rules = world.call("GET", role)["rules"]
    world.call("PATCH", role, {"rules": [r for r in rules if r["resources"] != ["pods"]]})
    try:
        verdict = (503, "the watch of pods is not up to date")
        wait_for(lambda: operator.get("/healthz") == verdict, "the liveness probe to fail")
        assert operator.get("/readyz") == verdict
    finally:
        world.call("PATCH", role, {"rules": rules})
    operator.wait_until_ready()
    assert operator.get("/healthz") == (200, "ok")


def test_poisoned_groups_do_not_starve_the_others(world, namespace, start):
    operator = start()
    deaf = [f"deaf{number}" for number in range(18)]  # more than the operator has workers
    world.coordinators.manners = {"garbled": "garbled", "restless": "restless"}
    world.coordinators.manners |= dict.fromkeys(deaf, "deaf")
    form(world, namespace, "unreadable", "restless")
    # The API server takes this time, and Python cannot read it.
    poison = {"status": {"completionTime": "0000-01-01T00:00:00Z"}}
    world.call("PATCH", f"{groups(namespace)}/unreadable/status", poison)
    world.create(namespace, SMALL, "garbled", *deaf)
    world.wait_for_phase("Provisioning", namespace, *deaf)

    def instructed(name):
        return world.with_coordinator(namespace, name, lambda it: it.instructions)

    wait_for(lambda: len(pod_uids(world, namespace)) == 3 * (len(deaf) + 3), "the pods")
    wait_for(lambda: all(map(instructed, deaf)), "the instructions")
    began = time.monotonic()
    serial = world.with_coordinator(namespace, "restless", lambda it: it.report.serial)
    form(world, namespace, "healthy")

    # None waited for a deaf coordinator, which takes 10 s.
    page = operator.get("/metrics")[1]
    quick, every = re.findall(r'reconcile_seconds_bucket{le="(?:10.0|\+Inf)"} (.*)', page)
    assert quick == every
    heard = world.with_coordinator(namespace, "restless", lambda it: it.report.serial) - serial
    assert heard <= 32 + 2 * (time.monotonic() - began)
    assert operator.metric("reconcile_errors_total", cause="Unexpected")
    assert {line.get("group") for line in operator.log() if "exception" in line} == {"unreadable"}

    world.call(
        "PATCH", f"{groups(namespace)}/unreadable/status", {"status": {"completionTime": None}}
    )


def test_an_outage_of_the_api_server_costs_no_restart_and_loses_no_failure(world, namespace, start):
    operator = start(lease_seconds=4, watch_seconds=1)
    form(world, namespace, "old")
    pods, epoch = pod_uids(world, namespace), world.status(namespace, "old")["epoch"]

    world.plane.kill("kube-apiserver")
    try:
        wait_for(lambda: not operator.metric("leader"), "the Lease to run out")
        world.with_coordinator(namespace, "old", lambda it: (it.break_down("RankDied"), it.form()))
        # Longer than the watches may be behind while the API server answers.
        unanswered = operator.metric("api_requests_total", code="none")

        def outlasted():
            assert operator.get("/healthz") == (200, "ok")
            return operator.metric("api_requests_total", code="none") > unanswered + 10

        wait_for(outlasted, "more attempts")
        status, why = operator.get("/readyz")
        assert status == 503
        assert "cannot use the Lease" in why
    finally:
        world.plane.start_api_server()

    wait_for(lambda: world.status(namespace, "old")["epoch"] > epoch, "the new epoch")
    world.wait_for_phase("Ready", namespace, "old")
    status = world.status(namespace, "old")
    assert (status["restarts"], status["lastFailure"]["reason"]) == (1, "RankDied")
    assert pod_uids(world, namespace) == pods
    operator.wait_until_ready()
    form(world, namespace, "new")
