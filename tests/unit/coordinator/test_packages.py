"""Packages on a coordinator's fake pods: the same on all, and changed on all or on none."""

import asyncio
from dataclasses import replace

import pytest

from kubecollective_worker.contracts.packages import PackageLock, RolePins
from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.coordinator.packages import ChangeFailed
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.fake_index import INSTALL_SECONDS
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, job, pooled, role
from tests.unit.coordinator.virtual_time import on_virtual_time

STORED = PackageLock(("einops",), ("peft",), (RolePins("worker", ("einops==0", "peft==0")),))


def in_force(group):
    """The different pins that the live pods have."""
    actors = (actor for each in group.runtime.containers for actor in each.live_actors)
    return {actor.packages for actor in actors if isinstance(actor, FakeAgent)}


def add(group, *requirements):
    return asyncio.ensure_future(group.coordinator.packages.add(requirements))


@pytest.mark.parametrize(("make", "start"), [(job, "launch"), (role, "enter")])
@on_virtual_time
async def test_the_users_code_starts_only_once_every_pod_has_the_packages(make, start):
    group = ScriptedGroup(make(), packages=("einops",))
    await group.until(lambda: group.report.packages.waiting)
    await group.until(lambda: group.calls(start))
    assert in_force(group) == {("einops==1",)}
    assert len(group.calls("resolve_packages")) == 1
    assert not group.report.packages.waiting


@on_virtual_time
async def test_a_change_keeps_the_ranks_and_serves_calls_meanwhile():
    group = await formed(packages=("einops",))
    ranks, standbys = group.ranks(), group.standbys(0)
    group.runtime.index.latest["einops"] = 2
    group.configure(packages=("einops", "peft"))
    await group.call()
    assert in_force(group) == {("einops==1",)}
    await group.until(lambda: group.report.packages.lock.from_spec == ("einops", "peft"))
    assert in_force(group) == {("einops==1", "peft==1")}
    assert (group.ranks(), group.standbys(0)) == (ranks, standbys)

    await add(group, "numpy")
    await asyncio.sleep(1)
    assert len(group.standbys(0)) == 1 and group.standbys(0) != standbys, "it had the old numpy"
    group.configure(packages=())
    await group.until(lambda: not group.report.packages.lock.from_spec)
    assert in_force(group) == {("numpy==1",)}
    assert group.ranks() == ranks


@on_virtual_time
async def test_a_failure_in_one_pod_changes_none_and_a_spec_is_tried_again():
    group = await formed(role(replicas=3), packages=("einops",))
    group.runtime.index.full_disks.add("uid-worker-2")
    with pytest.raises(ChangeFailed, match=r"pod worker-2: uv ended with 2\nNo space left"):
        await add(group, "peft")
    assert not group.report.packages.failure, "only the caller is told"

    group.configure(packages=("einops==2",))
    await group.until(lambda: "No space left" in group.report.packages.failure)
    assert in_force(group) == {("einops==1",)}
    assert group.role().step is Step.READY and not group.report.packages.obstacle
    group.runtime.index.full_disks.clear()
    await group.until(lambda: not group.report.packages.failure)
    assert in_force(group) == {("einops==2",)}


@on_virtual_time
async def test_a_caller_who_leaves_changes_nothing():
    group = await formed()
    adding = add(group, "peft")
    await asyncio.sleep(1.5 * INSTALL_SECONDS)
    adding.cancel()
    await asyncio.sleep(5 * INSTALL_SECONDS)
    assert in_force(group) == {()} and group.report.packages.lock == PackageLock()
    assert len(group.calls("give_up_packages")) == 2, "each pod stops its installer"


@on_virtual_time
async def test_a_spare_and_the_pod_that_replaces_it_get_the_same_versions():
    group = await formed(pooled(job, spares=1), packages=("einops",))
    group.runtime.index.latest["einops"] = 2
    await group.until(lambda: group.role().spares[0].ready)
    lost = group.container(0)
    lost.crash()
    group.remove_pod(lost.node.pod_uid)
    group.add_pod()
    await group.until(lambda: group.role().spares and group.role().spares[0].ready)
    assert in_force(group) == {("einops==1",)}
    assert len(group.calls("resolve_packages")) == 1


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("after", [0.5, 1.5, 1.9])
@on_virtual_time
async def test_a_pod_that_is_lost_during_a_change_comes_back_with_it(index, after):
    group = await formed()
    adding = add(group, "peft")
    await asyncio.sleep(after * INSTALL_SECONDS)
    group.restart_container(index)
    await adding
    await group.until_all_ready()
    assert in_force(group) == {("peft==1",)}


@on_virtual_time
async def test_a_new_pod_that_cannot_install_holds_its_role_up_and_costs_no_restart():
    group = await formed(packages=("einops",))
    group.runtime.index.full_disks.add("uid-worker-1")
    group.restart_container(1)
    await group.until(lambda: "No space left" in group.report.packages.obstacle)
    charged = group.report.charged
    await asyncio.sleep(1000)
    assert (group.role().step, group.report.charged) == (Step.PREPARING, charged)
    group.runtime.index.full_disks.clear()
    await group.until_all_ready(seconds=400)
    assert not group.report.packages.failure


@on_virtual_time
async def test_a_new_coordinator_installs_the_stored_pins_and_resolves_nothing():
    group = await formed(packages=("einops",), package_lock=STORED)
    assert in_force(group) == {("einops==0", "peft==0")}
    assert not group.calls("resolve_packages") and group.coordinator.packages.is_stored


@on_virtual_time
async def test_a_new_coordinator_falls_back_on_the_stored_pins_if_the_spec_fails():
    group = await formed(packages=("nowhere",), package_lock=STORED)
    assert in_force(group) == {("einops==0", "peft==0")}
    assert "nowhere was not found" in group.report.packages.failure


@on_virtual_time
async def test_other_pods_resolve_again_and_the_spec_overrides_what_was_added():
    group = await formed(packages=("einops", "peft==3"), package_lock=replace(STORED, stale=True))
    assert in_force(group) == {("einops==0", "peft==3")}
    assert group.report.packages.lock.added == ()


@on_virtual_time
async def test_a_group_whose_first_packages_fail_starts_when_the_spec_is_fixed():
    group = ScriptedGroup(job(), packages=("nowhere",))
    await group.until(lambda: "nowhere was not found" in group.report.packages.obstacle)
    assert group.report.packages.lock is None and not group.calls("launch")
    group.configure(packages=("peft",))
    assert not group.report.packages.obstacle
    await group.until_all_ready()
    assert in_force(group) == {("peft==1",)}


@on_virtual_time
async def test_a_group_stops_while_it_installs():
    group = ScriptedGroup(packages=("einops",))
    await group.until(lambda: group.report.packages.waiting)
    group.configure(stop=True)
    assert await group.until_step(Step.STOPPED) < INSTALL_SECONDS
