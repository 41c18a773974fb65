"""Leader election between two replicas of the operator."""

import signal

from hack.cluster import chart
from hack.waiting import wait_for
from kubecollective_operator.model.timestamps import seconds
from tests.operations.steps import SMALL, form, wait_for_ready_event, wait_for_takeover, writes

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases/{chart.RELEASE}"


def lease(simulation):
    return simulation.call("GET", LEASE)["spec"]


def test_a_killed_leader_is_replaced_within_20_seconds_and_nothing_is_rewritten(
    simulation, namespace, start
):
    leader, standby = start(), start()
    form(simulation, namespace, "old")
    wait_for_ready_event(simulation, namespace)
    assert [each.metric("leader") for each in (leader, standby)] == [1, 0]
    assert [each.metric("groups") for each in (leader, standby)] == [1, 0]
    assert standby.metric("api_requests_total") == standby.metric(
        "api_requests_total", method="GET"
    )

    before = writes(simulation)
    leader.process.kill()
    leader.process.wait()
    last_renewal = seconds(lease(simulation)["renewTime"])
    wait_for_takeover(standby)
    assert lease(simulation)["holderIdentity"] == standby.name
    assert 15 <= seconds(lease(simulation)["acquireTime"]) - last_renewal <= 20
    assert writes(simulation) == before
    form(simulation, namespace, "new")


def test_a_leader_that_is_asked_to_stop_hands_over_without_the_wait(simulation, start):
    leader, standby = start(lease_seconds=3600), start(lease_seconds=4)
    assert lease(simulation)["holderIdentity"] == leader.name
    assert leader.stop() == 0
    standby.wait_until_leading()


def test_a_restarted_container_takes_its_own_lease_up_again(simulation, start):
    crashed = start(lease_seconds=3600, identity="pod")
    crashed.process.kill()
    start(identity="pod").wait_until_leading()


def test_deleting_the_lease_never_makes_two_leaders(simulation, start):
    leader, standby = start(lease_seconds=6), start(lease_seconds=6)
    leader.process.send_signal(signal.SIGSTOP)
    last_renewal = seconds(lease(simulation)["renewTime"])
    simulation.call("DELETE", LEASE)
    standby.wait_until_leading()
    assert seconds(lease(simulation)["acquireTime"]) - last_renewal > 6 * 2 / 3


def test_a_frozen_leader_does_nothing_when_it_wakes(simulation, namespace, start):
    frozen = start(lease_seconds=4)
    form(simulation, namespace, "old")
    wait_for_ready_event(simulation, namespace)
    # The successor serves another namespace, so the frozen one still has work to do.
    successor = start(lease_seconds=6, watch_namespace="default")
    frozen.process.send_signal(signal.SIGSTOP)
    simulation.create(namespace, SMALL, "new")
    simulation.with_coordinator(namespace, "old", lambda it: it.fail("RankDied"))
    successor.wait_until_leading()

    before = writes(simulation)
    frozen.process.send_signal(signal.SIGCONT)
    wait_for(lambda: any("stands by" in line["message"] for line in frozen.log()), "its demotion")
    frozen.wait_until_ready()
    assert not frozen.metric("leader")
    assert writes(simulation) == before
    assert simulation.status(namespace, "old")["phase"] == "Ready"

    successor.stop()
    simulation.wait_for_phase("Recovering", namespace, "old")
    simulation.wait_for_phase("Ready", namespace, "new")
