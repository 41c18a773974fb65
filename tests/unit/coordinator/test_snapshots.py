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
from tests.unit.coordinator.fake_actors import FakeAgent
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


def test_each_part_of_a_last_snapshot_is_in_a_pod_that_stays():
    nodes = dict(zip("pqrs", "abcb", strict=True))
    usual = {"p": ["q"], "q": ["r"], "r": ["s"], "s": ["p"]}
    assert copies.for_stop(usual, nodes, ["p", "s"]) == {
        "p": [],
        "q": ["p"],
        "r": ["s"],
        "s": ["p"],
    }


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
    assert [(s.stop, targets(s)) for s in last] == [(Stop.LEAVES, hosts(spare)), (Stop.STAYS, [])]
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
    assert [(told(each).stop, told(each).outlives_stop) for each in members] == [
        (Stop.LEAVES, False)
    ] * 2


@on_virtual_time
async def test_nobody_waits_for_a_last_snapshot_once_a_member_is_gone():
    group = await formed(pooled(job, **KEPT))
    _, other = agents(group)
    group.container(0).drain()
    await group.until(lambda: told(other).stop is Stop.STAYS)
    group.container_of(group.spec().pods[0].uid).crash()
    await group.until(lambda: told(other).stop is Stop.TOO_LATE)


@on_virtual_time
async def test_a_warm_role_that_is_scaled_down_hands_its_parts_over():
    group = await formed(pooled(role, replicas=3, min_replicas=1, **KEPT))
    first, *others = agents(group)
    group.change_role(replace(group.spec(), replicas=1))
    await asyncio.sleep(5)
    for each in others:
        last = next(settings for settings in each.store_settings if settings.stop)
        assert (last.stop, targets(last)) == (Stop.LEAVES, hosts(first))


@pytest.mark.parametrize(("kind", "same_run"), [(job, True), (role, False)])
@on_virtual_time
async def test_a_reset_begins_a_new_run_only_in_a_warm_role(kind, same_run):
    group = await formed(pooled(kind, **KEPT))
    agent, _ = agents(group)
    before = told(agent)
    group.coordinator.roles["worker"].reset()
    await group.until(lambda: told(agent).epoch > before.epoch)
    assert (told(agent).secret == before.secret, told(agent).restarted) == (same_run, same_run)
