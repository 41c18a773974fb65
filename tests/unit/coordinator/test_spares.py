"""Spares, elastic roles and their fencing, in a real coordinator on fake actors.

The fakes assert that no rank of an earlier epoch lives when a job or a warm role starts.
"""

import asyncio
import random
from dataclasses import replace

import pytest

from kubecollective.api import Recovery
from kubecollective_worker.contracts import lease
from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import DesiredLink, DesiredMember, Step
from kubecollective_worker.coordinator import fence
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.coordinator.fence import Fence
from kubecollective_worker.coordinator.membership import GROW_AFTER_SECONDS, STABLE_SECONDS
from kubecollective_worker.coordinator.pod_monitor import PodMonitor
from kubecollective_worker.coordinator.spare import RECHECK_SECONDS
from tests.unit.coordinator.fake_actors import IMPORT_SECONDS, FakeJob
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, job, pooled, role
from tests.unit.coordinator.test_training import train
from tests.unit.coordinator.virtual_time import now, on_virtual_time

KINDS = pytest.mark.parametrize(
    ("kind", "backend"), [(job, "gloo"), (job, "nccl"), (role, "gloo"), (role, "nccl")]
)
FENCED_SECONDS = 10 + fence.MARGIN_SECONDS


def reasons(group):
    return [each.reason for each in group.report.recoveries]


def world(group):
    return [(process.info.rank, process.info.world_size) for process in group.ranks()]


def delete(group, index):
    container = group.container(index)
    container.drain()
    asyncio.get_running_loop().call_later(0.3, container.crash)
    group.remove_pod(container.node.pod_uid)


@KINDS
@on_virtual_time
async def test_a_spare_takes_a_deleted_pods_ranks_with_no_word_from_the_operator(kind, backend):
    group = await formed(pooled(kind, backend=backend, spares=1))
    (spare,), (_, other) = group.role().spares, group.role().members
    assert spare.ready
    group.container(0).drain()
    assert await group.until_formed_again() < 0.5
    assert group.role().members == (spare.uid, other)
    assert world(group) == [(rank, 4) for rank in range(4)]
    assert (reasons(group), group.report.charged) == (["PodDeleted", "SpareUsed"], 0)


@on_virtual_time
async def test_a_role_is_ready_without_its_spare_and_is_not_disturbed_when_that_comes_or_goes():
    group = await formed(pooled(job, pods=2, spares=1))
    uid = group.add_pod()
    await group.until(lambda: group.role().spares[0].ready)
    group.container_of(uid).set_reachable(False)
    await group.until(lambda: group.role().abandoned == (uid,))
    assert (group.role().epoch, group.role().step, reasons(group)) == (1, Step.READY, [])


@on_virtual_time
async def test_spares_are_added_to_a_running_role_and_removed_again_in_place():
    group = await formed(plain := job())
    assigned = tuple(pod.uid for pod in plain.pods)
    group.change_role(pooled(job, spares=1))
    await group.until(lambda: group.role().spares[0].ready)
    assert group.role().members == assigned
    group.change_role(plain)
    await asyncio.sleep(30)
    assert (group.role().epoch, group.role().step) == (1, Step.READY)


@on_virtual_time
async def test_a_spare_that_fails_its_check_is_reported_and_not_used_until_it_passes():
    group = await formed(pooled(job, pods=2, spares=1))
    group.inject("join", 0, FormationError("NoCUDA", "no device"))
    uid = group.add_pod()
    await group.until(lambda: group.role().spares[0].trouble == "NoCUDA: no device")
    delete(group, 0)
    assert await group.until_formed_again() > RECHECK_SECONDS
    assert reasons(group)[0] == "SpareFailed" and group.role().members[0] == uid


@on_virtual_time
async def test_a_spare_gets_the_imports_of_a_member_once_that_has_them():
    group = await formed(pooled(job, spares=1, preload=True))
    container = group.container_of(group.role().spares[0].uid)
    (agent,) = container.live_actors
    assert agent.preloaded is None
    train(group)
    await asyncio.sleep(11)
    infos, launch, records = agent.preloaded
    assert {info.host for info in infos} == {container.node.host}
    assert (launch.command, records) == (group.spec().command, ["imports of 0", "imports of 1"])


@pytest.mark.parametrize("steps", [True, False])
@on_virtual_time
async def test_a_job_that_makes_no_step_with_a_spare_is_then_verified_whole(steps):
    group = await formed(pooled(job, spares=1))
    delete(group, 0)
    await group.until_formed_again()
    if steps:
        train(group)
    await asyncio.sleep(15)
    group.ranks()[0].die(code=1)
    await group.until_formed_again()
    assert (2, Step.VERIFYING) not in group.steps()
    assert ((3, Step.VERIFYING) in group.steps()) != steps


@on_virtual_time
async def test_a_least_bandwidth_is_measured_again_with_a_spare():
    group = await formed(pooled(job, spares=1), min_bus_bandwidth=1)
    delete(group, 0)
    await group.until_formed_again()
    assert (2, Step.VERIFYING) in group.steps()


async def cut_off_a_member(kind, backend="gloo", **fields):
    group = await formed(pooled(kind, backend=backend, **fields), shrink_after=0)
    for process in group.ranks():
        process.save_seconds, process.stalled_since = 500, now()
    container = group.container(1)
    container.set_reachable(False)
    return group, container, await group.until_formed_again()


@KINDS
@pytest.mark.parametrize("fields", [{"spares": 1}, {"min_replicas": 1}], ids=str)
@on_virtual_time
async def test_a_pod_that_is_cut_off_is_waited_out_and_no_longer(kind, backend, fields):
    group, container, seconds = await cut_off_a_member(kind, backend, **fields)
    assert FENCED_SECONDS - 1.1 < seconds < FENCED_SECONDS + 1
    assert group.failure() == ("PodUnreachable", None, int("spares" in fields))
    container.set_reachable(True)
    await group.until(lambda: [spare.ready for spare in group.role().spares] == [True])


@pytest.mark.parametrize("lease_seconds", [5, 30])
@on_virtual_time
async def test_the_lease_sets_both_the_wait_and_the_outage_that_does_no_harm(lease_seconds):
    group, _, seconds = await cut_off_a_member(job, spares=1, lease_seconds=lease_seconds)
    assert seconds == pytest.approx(lease_seconds + fence.MARGIN_SECONDS, abs=1.1)
    group.container(0).set_reachable(False)
    await asyncio.sleep(lease_seconds - 3)
    group.container(0).set_reachable(True)
    await asyncio.sleep(60)
    assert (group.role().epoch, group.role().step) == (2, Step.READY)


def test_the_spec_allows_no_lease_that_an_agent_or_the_operator_would_not_expect():
    schema = Recovery.model_json_schema()["properties"]["leaseSeconds"]
    assert (schema["minimum"], schema["maximum"]) == (lease.SHORTEST.kill_at, lease.LONG.kill_at)


@pytest.mark.parametrize("kind", [job, role])
def test_a_fence_that_does_not_wait_would_be_caught(kind, monkeypatch):
    monkeypatch.setattr(Fence, "wait", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(PodMonitor, "_may_miss", lambda _: 4)
    with pytest.raises(AssertionError, match="two attempts"):
        on_virtual_time(cut_off_a_member)(kind, spares=1)


@on_virtual_time
async def test_a_closed_connection_is_no_proof_that_the_ranks_have_stopped():
    group = await formed(pooled(job, spares=1))
    group.container(1).crash()
    assert await group.until_formed_again() > FENCED_SECONDS - 1.1


@on_virtual_time
async def test_a_new_coordinator_waits_out_a_silent_pod_that_it_does_not_choose():
    group = await formed(pooled(job, spares=1))
    group.container(1).set_reachable(False)
    for container in group.runtime.containers:
        for agent in container.live_actors if container.reachable else ():
            agent.die()
    group.coordinator.send = lambda _: None
    for monitor in group.coordinator.role("worker").pool.monitors.values():
        monitor._task.cancel()
    second, start = Coordinator(group.runtime), now()
    second.configure(replace(group.desired, first_epoch=1001, epoch_limit=2000))
    await second.role("worker").ready()
    assert lease.LONG.kill_at < now() - start < lease.LONG.kill_at + 4


@KINDS
@on_virtual_time
async def test_an_elastic_role_shrinks_in_steps_waits_below_its_least_and_grows_back(kind, backend):
    elastic = pooled(kind, backend=backend, replicas=4, min_replicas=2, replica_step=2)
    group = await formed(elastic, shrink_after=20, charge_limit=0)
    delete(group, 1)
    assert 20 <= await group.until_formed_again() < 21 + IMPORT_SECONDS
    assert world(group) == [(rank, 4) for rank in range(4)]
    await asyncio.sleep(15)
    delete(group, 0)
    assert await group.until_formed_again() < 1  # The third pod has waited as a spare.
    delete(group, 0)
    await asyncio.sleep(300)
    assert (group.role().step, group.role().joined) == (Step.WAITING, False)
    group.add_pod()
    assert await group.until_formed_again() < 1 + IMPORT_SECONDS
    group.add_pod(), group.add_pod()
    assert await group.until_formed_again() > GROW_AFTER_SECONDS
    assert world(group) == [(rank, 8) for rank in range(8)]
    assert reasons(group).count("Resized") == 2 and "ProcessReplaced" not in reasons(group)


@pytest.mark.parametrize("change", ["a pod returns", "replicas are lowered"])
@on_virtual_time
async def test_a_planned_change_of_size_gives_the_job_its_time_to_save(change):
    elastic = pooled(job, replicas=3, pods=2, min_replicas=1, stop_seconds=90)
    group = await formed(elastic, grace_seconds=5)
    for process in (old := group.ranks()):
        process.save_seconds = 50
    group.add_pod() if change == "a pod returns" else group.change_role(
        replace(elastic, replicas=1)
    )
    assert await group.until(lambda: (2, Step.READY) in group.steps()) > 50
    assert [process.grace for process in old] == [90] * 4
    assert (reasons(group), group.report.last_failure) == (["Resized"], None)
    assert (2, Step.VERIFYING) not in group.steps()


@on_virtual_time
async def test_a_job_that_is_ending_does_not_grow():
    group = await formed(pooled(job, pods=1, min_replicas=1))
    group.ranks()[0].die(code=0)
    group.add_pod()
    await asyncio.sleep(100)
    group.ranks()[1].die(code=0)
    await group.until_step(Step.SUCCEEDED)
    assert group.role().epoch == 1


@on_virtual_time
async def test_a_warm_role_grows_between_two_calls_and_its_link_with_it():
    link = DesiredLink("both", "gloo", (DesiredMember("worker"), DesiredMember("other")))
    group = await formed(pooled(pods=1, min_replicas=1), role("other", replicas=1), links=(link,))
    group.inject("execute", 0, lambda _: asyncio.sleep(200))
    slow, following = group.call(), group.call()
    group.add_pod()
    assert (len((await slow).values), len((await following).values)) == (2, 4)
    assert (await slow).kind is ResultKind.DONE
    await group.until_all_ready()
    assert {process.links["both"]["world_size"] for process in group.ranks("other")} == {6}
    assert group.role("other").epoch <= 2


@on_virtual_time
async def run_with_faults(seed):
    chance = random.Random(seed)
    kind, backend = chance.choice([job, role]), chance.choice(["gloo", "nccl"])
    least = chance.choice([0, 1, 2])
    spec = pooled(kind, backend=backend, replicas=3, min_replicas=least, spares=int(least < 2))
    spec = replace(spec, lease_seconds=chance.choice([5, 10]))
    group = ScriptedGroup(spec, charge_limit=1000, shrink_after=chance.choice([0, 5]))
    later = asyncio.get_running_loop().call_later
    for _ in range(20):
        if chance.random() < 0.5:
            await group.runtime.until(lambda: group.role().step is Step.LAUNCHING, 20)
        await asyncio.sleep(chance.choice([0, 0.002, 1, 5, 20]))
        container = group.container_of(uid := chance.choice(group.spec().pods).uid)
        for process in group.live_processes():
            process.save_seconds = 500 * (seed % 2)
        match chance.choice(["cut", "cut", "delete", "restart", "kill", "scale"]):
            case "cut":
                container.set_reachable(False)
                later(chance.choice([3, 9.5, 12, 40]), container.set_reachable, True)
            case "delete":
                container.drain()
                later(chance.choice([0, 2]), container.crash)
                group.remove_pod(uid)
                later(chance.choice([0, 8, 50]), group.add_pod)
            case "restart":
                container.crash()
                group.runtime.start_container(uid)
            case "kill":
                jobs = [p for p in group.live_processes() if p.container is container]
                for process in chance.sample(
                    targets := container.live_actors + jobs, bool(targets)
                ):
                    process.die()
            case "scale" if least:
                group.change_role(replace(group.spec(), replicas=chance.choice([2, 3])))
    await asyncio.sleep(STABLE_SECONDS + 100)
    report = group.role()
    assert report.step is Step.READY and len(report.members) == group.spec().replicas
    assert all(spare.ready for spare in report.spares)
    working = [p for p in group.live_processes() if p.info]
    assert sorted(working, key=lambda process: process.info.rank) == group.ranks()
    assert all(p.container is group.container(p.info.pod_index) for p in working)
    assert all(isinstance(p, FakeJob) for p in group.live_processes()) == (kind is job)
    await group.coordinator.stop()
    assert group.live_processes() == []
    assert all(isinstance(a, FakeAgent) for c in group.runtime.containers for a in c.live_actors)


@pytest.mark.parametrize("seed", range(16))
def test_no_faults_make_two_attempts_overlap_or_keep_the_role_from_its_full_size(seed):
    run_with_faults(seed)


def test_the_random_faults_find_a_lease_that_is_not_waited_out(monkeypatch):
    monkeypatch.setattr(fence, "MARGIN_SECONDS", -3)
    with pytest.raises(AssertionError, match="two attempts"):
        for seed in range(16):
            run_with_faults(seed)
