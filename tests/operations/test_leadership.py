"""Two replicas, one Lease."""

import signal

from hack.cluster import chart
from hack.waiting import wait_for
from kubecollective_operator.model.timestamps import seconds
from tests.operations.scenes import SMALL, form, wait_for_ready_event, wait_for_takeover, writes

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases/{chart.RELEASE}"


def lease(world):
    return world.call("GET", LEASE)["spec"]


def test_a_killed_leader_is_replaced_within_20_seconds_and_nothing_is_rewritten(
    world, namespace, start
):
    leader, standby = start(), start()
    form(world, namespace, "old")
    wait_for_ready_event(world, namespace)
    assert [each.metric("leader") for each in (leader, standby)] == [1, 0]
    assert [each.metric("groups") for each in (leader, standby)] == [1, 0]
    assert standby.metric("api_requests_total") == standby.metric(
        "api_requests_total", method="GET"
    )

    before = writes(world)
    leader.process.kill()
    leader.process.wait()
    last_renewal = seconds(lease(world)["renewTime"])
    wait_for_takeover(standby)
    assert lease(world)["holderIdentity"] == standby.name
    assert 15 <= seconds(lease(world)["acquireTime"]) - last_renewal <= 20
    assert writes(world) == before
    form(world, namespace, "new")


def test_a_leader_that_is_asked_to_stop_hands_over_without_the_wait(world, start):
    leader, standby = start(lease_seconds=3600), start(lease_seconds=4)
    assert lease(world)["holderIdentity"] == leader.name
    assert leader.stop() == 0
    standby.wait_until_leading()


def test_a_restarted_container_takes_its_own_lease_up_again(world, start):
    crashed = start(lease_seconds=3600, identity="pod")
    crashed.process.kill()
    start(identity="pod").wait_until_leading()


def test_deleting_the_lease_never_makes_two_leaders(world, start):
    leader, standby = start(lease_seconds=6), start(lease_seconds=6)
    leader.process.send_signal(signal.SIGSTOP)
    last_renewal = seconds(lease(world)["renewTime"])
    world.call("DELETE", LEASE)
    standby.wait_until_leading()
    assert seconds(lease(world)["acquireTime"]) - last_renewal > 6 * 2 / 3


def test_a_frozen_leader_does_nothing_when_it_wakes(world, namespace, start):
    frozen = start(lease_seconds=4)
    form(world, namespace, "old")
    wait_for_ready_event(world, namespace)
    # The successor serves another namespace, so the work stays there to tempt the frozen one.
    successor = start(lease_seconds=6, watch_namespace="default")
    frozen.process.send_signal(signal.SIGSTOP)
    world.create(namespace, SMALL, "new")
    world.with_coordinator(namespace, "old", lambda it: it.break_down("RankDied"))
    successor.wait_until_leading()

    before = writes(world)
    frozen.process.send_signal(signal.SIGCONT)
    wait_for(lambda: any("stands by" in line["message"] for line in frozen.log()), "its demotion")
    frozen.wait_until_ready()
    assert not frozen.metric("leader")
    assert writes(world) == before
    assert world.status(namespace, "old")["phase"] == "Ready"

    successor.stop()
    world.wait_for_phase("Recovering", namespace, "old")
    world.wait_for_phase("Ready", namespace, "new")
