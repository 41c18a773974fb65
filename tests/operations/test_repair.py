"""Repairs of deleted children, and the Events of recoveries, on a real API server."""

import json

import pytest

from hack.waiting import wait_for
from tests.operations.steps import SMALL, form, wait_for_takeover, writes

JOB = SMALL | {"workers": [{"replicas": 2, "command": ["python", "train.py"]}]}


@pytest.fixture
def kubectl(simulation, namespace):
    return lambda *arguments: simulation.cluster.kubectl(*arguments, "-n", namespace)


def items(kubectl, *query):
    return json.loads(kubectl("get", *query, "-o=json"))["items"]


def test_each_child_is_made_again_as_it_was_and_the_job_runs_on(
    simulation, namespace, start, kubectl
):
    def content(kind):
        return [each.get("spec") or each["data"] for each in items(kubectl, kind)]

    def repairs():
        return items(kubectl, "events", "--field-selector=reason=Repaired")

    operator = start()
    form(simulation, namespace, "job", spec=JOB)
    # The Secret's second deletion is seen only if the new policy has the right owner.
    for kind in ("secret", "networkpolicy", "secret", "pdb"):
        before = wait_for(lambda kind=kind: content(kind), f"the {kind}")
        kubectl("delete", kind, "--all", "--wait=false")
        assert wait_for(lambda kind=kind: content(kind), f"the {kind} again") == before
    assert len(repairs()) == 3
    status = simulation.status(namespace, "job")
    assert (status["phase"], status["epoch"], status["restarts"]) == ("Ready", 1, 0)

    operator.stop()
    kubectl("delete", "secret,networkpolicy", "--all")
    operator = start()
    wait_for(lambda: len(repairs()) == 5, "the repairs by the next operator")
    (secret,) = items(kubectl, "secret")
    uid = secret["metadata"]["uid"]
    wait_for(lambda: simulation.status(namespace, "job")["secretUid"] == uid, "the Secret's uid")

    operator.stop()
    before = writes(simulation)
    wait_for_takeover(start())
    assert writes(simulation) == before


def test_a_recovery_has_one_event_however_often_the_operator_restarts(
    simulation, namespace, start, kubectl
):
    def messages():
        found = items(kubectl, "events", "--field-selector=reason=CallFailed")
        return sorted(event["message"] for event in found)

    operator = start()
    form(simulation, namespace, "warm")
    simulation.with_coordinator(namespace, "warm", lambda it: it.recover("CallFailed", "first"))
    wait_for(messages, "the Event")
    operator.stop()
    simulation.with_coordinator(namespace, "warm", lambda it: it.recover("CallFailed", "second"))
    start()
    wait_for(lambda: "second" in messages(), "the second Event")
    assert messages() == ["first", "second"]
