"""What the coordinator tells the pods' snapshot stores, and where it has the copies go."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.contracts.snapshots import Stop
from kubecollective_worker.coordinator import copies
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.scripted_group import formed, job, pooled, role
from tests.unit.coordinator.virtual_time import on_virtual_time

KEPT = {"snapshot_memory": 1 << 30, "snapshot_copies": 2}


def agents(group, uids=None):
    containers = map(group.container_of, uids or group.role().members)
    return [a for c in containers for a in c.live_actors if isinstance(a, FakeAgent)]


def told(agent):
    return agent.store_settings[-1]


def hosts(*some):
    return [agent.container.node.host for agent in some]


def targets(settings):
    return [address.host for address in settings.targets]


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(st.sampled_from("abcd"), min_size=1, max_size=9), st.integers(1, 4), st.integers(0, 3)
)
def test_copies_are_on_as_many_nodes_as_there_can_be(nodes, count, spare_count):
    members = {f"member{index}": node for index, node in enumerate(nodes)}
    spares = {f"spare{index}": "de"[index % 2] for index in range(spare_count)}
    everywhere = members | spares
    placed = copies.place(members, spares, count)
    for uid in members:
        holders = [uid, *placed[uid]]
        assert len(set(holders)) == len(holders) == min(count, len(everywhere))
        assert len({everywhere[pod] for pod in holders}) == min(
            count, len(set(everywhere.values()))
        )


@pytest.mark.parametrize("nodes", ["aaa", "abc", "aabb", "abcabc", "aabbc"])
def test_every_pod_holds_equally_many_copies_where_that_is_possible(nodes):
    placed = copies.place(dict(enumerate(nodes)), {}, 2)
    assert Counter(pod for pods in placed.values() for pod in pods) == Counter(range(len(nodes)))


@pytest.mark.parametrize(("nodes", "count"), [("aaab", 2), ("aab", 3), ("ab", 3), ("aaaabbc", 3)])
def test_even_targets_are_other_pods_and_each_holds_as_many(nodes, count):
    placed, each = copies.evenly(dict(enumerate(nodes)), count), min(count, len(nodes)) - 1
    assert all(len(set(pods) - {uid}) == each for uid, pods in placed.items())
    assert set(Counter(pod for pods in placed.values() for pod in pods).values()) == {each}


@on_virtual_time
async def test_a_role_without_snapshots_opens_no_store():
    group = await formed(job())
    assert not group.calls("open_snapshot_store") + group.calls("configure_snapshots")


@on_virtual_time
async def test_a_drained_pods_last_snapshot_goes_to_a_pod_that_stays():
    group = await formed(pooled(job, spares=1, snapshot_memory=1 << 30, snapshot_copies=1))
    leaving, staying = agents(group)
    (spare,) = agents(group, [group.role().spares[0].uid])
    first = told(leaving)
    assert (first.stop, first.targets, first.restarted) == (None, (), False)
    assert [address.host for address in first.outsiders] == hosts(spare)
    group.container(0).drain()
    await group.until_formed_again()
    last = [next(s for s in agent.store_settings if s.stop) for agent in (leaving, staying)]
    assert [(s.stop, bool(s.successors)) for s in last] == [
        (Stop.SNAPSHOT, True),
        (Stop.SNAPSHOT, False),
    ]
    assert {address.host for address in leaving.handed_over_to} == set(hosts(staying, spare))
    assert (told(spare).secret, told(spare).stop, told(spare).restarted) == (
        first.secret,
        None,
        True,
    )


@on_virtual_time
async def test_a_lone_pods_copy_follows_its_spare():
    group = await formed(pooled(job, replicas=1, spares=1, **KEPT))
    (member,), spare = agents(group), group.role().spares[0].uid
    assert targets(told(member)) == hosts(*agents(group, [spare])) and told(member).on_other_nodes
    group.container_of(spare).crash()
    await group.until(lambda: not told(member).targets)
    assert not told(member).on_other_nodes


@on_virtual_time
async def test_no_snapshot_outlives_a_stop_of_the_group():
    group = await formed(pooled(job, **KEPT))
    members = agents(group)
    group.configure(stop=True)
    await group.until_step(Step.STOPPED)
    for each in members:
        order = next(settings for settings in each.store_settings if settings.stop)
        assert (order.stop, order.successors) == (Stop.CHECKPOINT, ())
        assert told(each).stop is Stop.TOO_LATE  # since a rank has exited


@on_virtual_time
async def test_a_suspension_overrules_the_order_of_a_drain():
    group = await formed(pooled(job, **KEPT))
    _, other = agents(group)
    group.container(0).drain()
    await group.until(lambda: told(other).stop is Stop.SNAPSHOT)
    group.configure(stop=True)
    await group.until(lambda: told(other).stop is not Stop.SNAPSHOT)


@on_virtual_time
async def test_a_spare_that_holds_a_copy_may_leave_during_a_stop():
    group = await formed(pooled(job, replicas=1, spares=1, **KEPT))
    (member,), pod = agents(group), group.role().members[0]
    group.container_of(pod).drain()
    await group.until(lambda: told(member).stop is Stop.SNAPSHOT)
    spec = group.spec()
    group.change_role(replace(spec, pods=tuple(each for each in spec.pods if each.uid == pod)))
    await group.until(lambda: told(member).stop is not Stop.SNAPSHOT)
    assert not told(member).targets


@on_virtual_time
async def test_a_pod_that_is_drained_while_the_role_waits_hands_over_too():
    group = await formed(job(replicas=3, **KEPT))
    _, second, third = agents(group, [pod.uid for pod in group.spec().pods])
    group.container(0).crash()
    await group.until_step(Step.WAITING)
    group.container(1).drain()
    await group.until(lambda: told(second).successors)
    assert [address.host for address in told(second).successors] == hosts(third)


@on_virtual_time
async def test_stalled_ranks_are_not_asked_for_a_last_snapshot():
    group = await formed(pooled(job, **KEPT))
    agent, _ = agents(group)
    group.coordinator.roles["worker"].restart_after_stall()
    await group.until(lambda: told(agent).epoch > 1)
    assert {each.stop for each in agent.store_settings} == {None, Stop.TOO_LATE}


@on_virtual_time
async def test_nobody_waits_for_a_last_snapshot_once_a_member_is_gone():
    group = await formed(pooled(job, **KEPT))
    _, other = agents(group)
    group.container(0).drain()
    await group.until(lambda: told(other).stop is Stop.SNAPSHOT)
    group.container_of(group.spec().pods[0].uid).crash()
    await group.until(lambda: told(other).stop is Stop.TOO_LATE)


@pytest.mark.parametrize("least", [0, 1])
@on_virtual_time
async def test_a_warm_role_that_is_scaled_down_hands_its_parts_over(least):
    group = await formed(
        pooled(role, replicas=3, min_replicas=1, **KEPT) if least else role(replicas=3, **KEPT)
    )
    spec = group.spec()
    first, *others = agents(group, [pod.uid for pod in spec.pods])
    group.change_role(replace(spec, replicas=1, pods=spec.pods if least else spec.pods[:1]))
    await asyncio.sleep(5)
    for each in others:
        assert [address.host for address in each.handed_over_to] == hosts(first)


@pytest.mark.parametrize(("kind", "same_run"), [(job, True), (role, False)])
@on_virtual_time
async def test_a_reset_begins_a_new_run_only_in_a_warm_role(kind, same_run):
    group = await formed(pooled(kind, **KEPT))
    agent, _ = agents(group)
    before = told(agent)
    group.coordinator.roles["worker"].reset()
    await group.until(lambda: told(agent).epoch > before.epoch)
    assert (told(agent).secret == before.secret, told(agent).restarted) == (same_run, same_run)
