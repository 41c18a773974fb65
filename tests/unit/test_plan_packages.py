"""What the operator stores of a group's packages, and hands to the next coordinator."""

import json
from dataclasses import asdict, replace

import pytest

from kubecollective_operator.observe.coordinators import parse_report
from kubecollective_worker.contracts.packages import (
    PackageLock,
    PackagesReport,
    RolePins,
    shortened,
)
from kubecollective_worker.contracts.protocol import Desired, Step
from tests.unit.world import World

LOCK = PackageLock(("einops",), ("peft",), (RolePins("worker", ("einops==1", "peft==2")),))
CONDITION = "PackagesInstalled"


def reporting(world, wanted, lock, **fields):
    world.coordinator.packages = PackagesReport(wanted, lock, **fields)
    sent = world.coordinator.report()
    assert parse_report(json.dumps(asdict(sent)).encode()).packages == sent.packages
    return world.settle()


def received(world):
    return Desired.from_json(json.loads(json.dumps(asdict(world.coordinator.state.desired))))


@pytest.fixture
def world():
    return reporting(World.ready(packages=["einops"]), ("einops",), LOCK)


def test_a_group_without_packages_shows_none():
    world = reporting(World.ready(), (), PackageLock())
    assert world.status.packages is None and world.status.condition(CONDITION) is None


def test_a_group_with_cpu_pods_is_told_that_they_get_none(world):
    assert "CPU pods" not in world.message(CONDITION)
    world = reporting(World.ready(packages=["einops"], cpuPods={}), ("einops",), LOCK)
    assert world.is_true(CONDITION) and "CPU pods have only" in world.message(CONDITION)


def test_a_change_that_fails_keeps_the_pods_the_pins_and_ready(world):
    assert world.is_true(CONDITION)
    pods, before = list(world.pods), world.status
    world.edit(packages=["einops", "nowhere"])
    world.settle()
    assert received(world).packages == ("einops", "nowhere")
    assert world.reason(CONDITION) == "InstallingPackages"
    reporting(world, ("einops", "nowhere"), LOCK, failure="uv ended with 1\nno nowhere")
    assert (world.reason(CONDITION), world.status.phase) == ("InstallFailed", "Ready")
    assert [event.message for event in world.events if event.warning] == [world.message(CONDITION)]
    assert (world.pods, world.status.packages) == (pods, before.packages)
    assert world.status.spec_hash == before.spec_hash


def test_the_next_coordinator_gets_the_pins_after_a_lost_head_or_a_suspension(world):
    first = world.coordinator
    world.remove_pod(world.head)
    world.settle()
    assert world.coordinator is not first and received(world).package_lock == LOCK
    for suspend in (True, False):
        world.edit(packages=["einops"], suspend=suspend)
        world.settle()
    assert received(world).package_lock == LOCK


def test_with_another_image_the_pins_are_only_preferred(world):
    world.edit(packages=["einops"], image="another")
    assert received(world.settle()).package_lock == replace(LOCK, stale=True)
    assert not world.is_true(CONDITION)


def test_a_group_that_cannot_start_for_its_packages_is_stalled_until_the_spec_changes():
    world = World(packages=["nowhere"])
    world.stuck_at = Step.PREPARING
    reporting(world.settle(), ("nowhere",), None, waiting=True)
    assert world.reason() == "InstallingPackages" and not world.is_true("Stalled")
    reporting(world, ("nowhere",), None, waiting=True, failure="no", obstacle="no")
    assert (world.reason("Stalled"), world.message("Stalled")) == ("InstallFailed", "no")
    world.edit(packages=["einops"])
    assert not world.settle().is_true("Stalled")


def test_pods_of_an_earlier_release_are_said_to_install_nothing():
    assert World.ready(packages=["einops"]).reason(CONDITION) == "EarlierRelease"


@pytest.mark.parametrize(
    "pins", [("--index-url=x",), ("a @ https://me:secret@host/a.whl",), ("a==1",) * 50_000]
)
def test_a_lock_that_is_unfit_for_a_status_is_not_stored(world, pins):
    before = world.status.packages
    reporting(world, ("einops",), replace(LOCK, roles=(RolePins("worker", pins),)))
    assert world.status.packages == before


def test_a_long_failure_keeps_its_first_line_and_its_end():
    short = shortened("uv ended with 1\n" + "compiling\n" * 100 + "no such header", 60)
    assert len(short) == 60
    assert short.startswith("uv ended with 1\n...") and short.endswith("no such header")
