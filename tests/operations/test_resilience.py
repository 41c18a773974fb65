"""The operator survives failures of the API server, and groups that misbehave."""

import http.client
import json
import re
import time
from contextlib import contextmanager

from hack.cluster import chart
from hack.cluster.layout import API_PORT
from hack.simulation.simulation import groups
from hack.waiting import wait_for
from tests.operations.steps import SMALL, form, pod_uids

FLOW_CONTROL = "flowcontrol.apiserver.k8s.io/v1"


def reasons(simulation, namespace, name):
    statuses = (version.get("status", {}) for version in simulation.history[namespace, name])
    return {found["reason"] for status in statuses for found in status.get("conditions", [])}


@contextmanager
def secrets_throttled(simulation):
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
    hog = http.client.HTTPSConnection("127.0.0.1", API_PORT, context=simulation.plane.trust)
    simulation.cluster.kubectl("create", "-f-", input=objects)
    try:
        simulation.cluster.kubectl("wait", "--for=condition=Dangling=False", "flowschema/none")
        # Even a level with no share serves one request at a time. This one never ends.
        hog.putrequest("POST", "/api/v1/namespaces/default/secrets")
        hog.putheader("Authorization", f"Bearer {simulation.plane.admin_token}")
        hog.putheader(
            "Impersonate-User", "system:serviceaccount:{namespace}:{name}".format(**account)
        )
        hog.putheader("Content-Type", "application/json")
        hog.putheader("Content-Length", "100")
        hog.endheaders()
        yield
    finally:
        hog.close()
        simulation.cluster.kubectl("delete", "-f-", input=objects)


def test_when_it_is_throttled_it_waits_as_told_and_blames_no_group(simulation, namespace, start):
    operator = start()
    with secrets_throttled(simulation):
        simulation.create(namespace, SMALL, "throttled")
        wait_for(lambda: operator.metric("api_requests_total", code="429"), "a refusal")
        began, refused = time.monotonic(), operator.metric("api_requests_total", code="429")
        wait_for(lambda: operator.metric("api_requests_total", code="429") >= refused + 3, "more")
        assert time.monotonic() - began > 2  # Retry-After is a second or more
        assert operator.metric("leader")
    simulation.wait_for_phase("Ready", namespace, "throttled")
    assert "CreationRefused" not in reasons(simulation, namespace, "throttled")


def test_watches_that_silently_stall_are_opened_again(simulation, namespace, start):
    operator = start(relayed=True, watch_seconds=2, lease_seconds=6)
    simulation.relay.stall()
    form(simulation, namespace, "unseen")
    operator.wait_until_ready()


def test_the_probes_fail_when_the_api_server_answers_and_a_watch_does_not(
    simulation, namespace, start
):
    operator = start(watch_seconds=1)
    role = f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{chart.RELEASE}"
    rules = simulation.call("GET", role)["rules"]
    simulation.call("PATCH", role, {"rules": [r for r in rules if r["resources"] != ["pods"]]})
    try:
        answer = (503, "the watch of pods is not up to date")
        wait_for(lambda: operator.get("/healthz") == answer, "the liveness probe to fail")
        assert operator.get("/readyz") == answer
    finally:
        simulation.call("PATCH", role, {"rules": rules})
    operator.wait_until_ready()
    assert operator.get("/healthz") == (200, "ok")


def test_poisoned_groups_do_not_starve_the_others(simulation, namespace, start):
    operator = start()
    unresponsive = [
        f"unresponsive{number}" for number in range(18)
    ]  # more than the operator has workers
    simulation.coordinators.behaviors = {"garbled": "garbled", "chatty": "chatty"}
    simulation.coordinators.behaviors |= dict.fromkeys(unresponsive, "unresponsive")
    form(simulation, namespace, "unreadable", "chatty")
    # The API server takes this time, and Python cannot read it.
    poison = {"status": {"completionTime": "0000-01-01T00:00:00Z"}}
    simulation.call("PATCH", f"{groups(namespace)}/unreadable/status", poison)
    simulation.create(namespace, SMALL, "garbled", *unresponsive)
    simulation.wait_for_phase("Provisioning", namespace, *unresponsive)

    def configured(name):
        return simulation.with_coordinator(namespace, name, lambda it: it.configure_requests)

    wait_for(
        lambda: len(pod_uids(simulation, namespace)) == 3 * (len(unresponsive) + 3), "the pods"
    )
    wait_for(lambda: all(map(configured, unresponsive)), "the configuration")
    began = time.monotonic()
    serial = simulation.with_coordinator(namespace, "chatty", lambda it: it.report.serial)
    form(simulation, namespace, "healthy")

    # None waited for an unresponsive coordinator, which takes 10 s.
    page = operator.get("/metrics")[1]
    quick, every = re.findall(r'reconcile_seconds_bucket{le="(?:10.0|\+Inf)"} (.*)', page)
    assert quick == every
    reports = simulation.with_coordinator(namespace, "chatty", lambda it: it.report.serial) - serial
    assert reports <= 32 + 2 * (time.monotonic() - began)
    assert operator.metric("reconcile_errors_total", cause="Unexpected")
    assert {line.get("group") for line in operator.log() if "exception" in line} == {"unreadable"}

    simulation.call(
        "PATCH", f"{groups(namespace)}/unreadable/status", {"status": {"completionTime": None}}
    )


def test_an_outage_of_the_api_server_costs_no_restart_and_loses_no_failure(
    simulation, namespace, start
):
    operator = start(lease_seconds=4, watch_seconds=1)
    form(simulation, namespace, "old")
    pods, epoch = pod_uids(simulation, namespace), simulation.status(namespace, "old")["epoch"]

    simulation.plane.kill("kube-apiserver")
    try:
        wait_for(lambda: not operator.metric("leader"), "the Lease to run out")
        simulation.with_coordinator(namespace, "old", lambda it: (it.fail("RankDied"), it.form()))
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
        simulation.plane.start_api_server()

    wait_for(lambda: simulation.status(namespace, "old")["epoch"] > epoch, "the new epoch")
    simulation.wait_for_phase("Ready", namespace, "old")
    status = simulation.status(namespace, "old")
    assert (status["restarts"], status["lastFailure"]["reason"]) == (1, "RankDied")
    assert pod_uids(simulation, namespace) == pods
    operator.wait_until_ready()
    form(simulation, namespace, "new")
