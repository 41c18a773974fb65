"""The coordinator on fake actors: a link between rank 1 of a trainer and two rollout ranks."""

import asyncio
import itertools

import pytest

from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import DesiredLink, DesiredMember, Step
from tests.unit.coordinator.fake_actors import BLOCK
from tests.unit.coordinator.scripted_group import ScriptedGroup, formed, role
from tests.unit.coordinator.virtual_time import on_virtual_time

ROLES = (role("trainer"), role("rollout", ranks_per_pod=1))


def links(backend="gloo"):
    members = (DesiredMember("trainer", (1,)), DesiredMember("rollout"))
    return (DesiredLink("weights", backend, members),)


def link(group):
    return group.report.links[0]


def members(group):
    return [group.ranks("trainer")[1], *group.ranks("rollout")]


def requests(group, name):
    """The calls that have asked a rank's probe for this step."""
    return [call for call in group.calls("ask") if call.args[1][0] == name]


@on_virtual_time
async def test_a_link_numbers_its_ranks_in_the_order_of_its_members():
    group = await formed(*ROLES, links=links())
    infos = [process.links["weights"] for process in members(group)]
    assert [(i["rank"], i["world_size"], i["epoch"]) for i in infos] == [
        (rank, 3, link(group).epoch) for rank in range(3)
    ]
    assert [call.args[1][3] for call in requests(group, "join_link")] == [0, 1, 1]
    assert [process.own_links for process in group.ranks("trainer")] == [[], ["weights"], [], []]
    assert link(group).master_address == "uid-trainer-0.pods:20003"
    assert requests(group, "reserve_gpu") == []


@on_virtual_time
async def test_a_link_on_the_ray_backend_reports_its_transport_while_it_is_formed():
    group = await formed(*ROLES, links=links("ray"))
    assert link(group).transport == "Gloo"
    group.ranks("rollout")[0].die()
    await group.until(lambda: link(group).step is Step.WAITING)
    assert link(group).transport == ""


@on_virtual_time
async def test_a_link_ends_with_one_role_and_forms_again_while_the_other_keeps_its_epoch():
    group = await formed(*ROLES, links=links())
    trainer, first = group.role("trainer"), link(group).epoch
    group.restart_container(1, "rollout")
    await group.until(lambda: not group.ranks("trainer")[1].links, seconds=1)
    assert link(group).step is Step.WAITING
    assert (await group.call(name="trainer")).kind is ResultKind.DONE
    assert group.calls("execute")[-1].args[3] == {"weights": first}
    await group.until_all_ready()
    assert link(group).epoch > group.role("rollout").epoch > first
    assert {process.links["weights"]["epoch"] for process in members(group)} == {link(group).epoch}
    assert group.role("trainer") == trainer


@on_virtual_time
async def test_a_link_that_fails_to_form_backs_off_and_holds_no_role_up():
    group = ScriptedGroup(*ROLES, links=links(), charge_limit=0)
    error = FormationError("LinkFailed", "no route to h\udcf6st")
    group.inject("join_link", 1, error, times=5, name="rollout")
    await group.until(lambda: link(group).trouble)
    assert link(group).trouble == r"its rank 2: no route to h\udcf6st"
    assert (await group.call(name="rollout")).kind is ResultKind.DONE
    await group.until_all_ready()
    starts = [call.time for call in requests(group, "open_link")]
    pauses = [round(later - earlier) for earlier, later in itertools.pairwise(starts)]
    assert pauses == [0, 1, 2, 4, 8]
    assert (link(group).trouble, group.failure()) == ("", None)


@on_virtual_time
async def test_a_link_whose_rank_does_not_answer_times_out_and_is_tried_again():
    group = ScriptedGroup(*ROLES, links=links(), rendezvous_seconds=20)
    group.inject("join_link", 0, BLOCK, name="rollout")
    await group.until(lambda: link(group).step is Step.RENDEZVOUS)
    assert await group.until(lambda: link(group).trouble) == pytest.approx(20, abs=0.5)
    await group.until_all_ready()


@on_virtual_time
async def test_an_interrupted_call_makes_its_roles_links_form_again():
    group = await formed(*ROLES, links=links())
    roles, first = group.report.roles, link(group).epoch
    group.inject("execute", 1, BLOCK, name="trainer")
    await group.call(name="trainer", timeout=1)
    await group.until(lambda: link(group).epoch > first)
    await group.coordinator.linked(["trainer", "rollout"])
    assert (link(group).step, group.report.roles) == (Step.READY, roles)


@on_virtual_time
async def test_an_nccl_link_releases_all_gpus_while_one_is_busy_and_forms_once_it_is_free():
    group = await formed(*ROLES, links=links("nccl"))
    busy, *idle = members(group)
    busy.gpu_busy = True
    group.coordinator.unlink(["trainer", "rollout"])
    epoch = link(group).epoch
    for _ in range(3):
        await group.until(lambda: all(process.reserved_for for process in idle))
        await group.until(lambda: not any(process.reserved_for for process in idle))
    await asyncio.sleep(2 * group.desired.rendezvous_seconds)
    assert (link(group).step, link(group).trouble) == (Step.RENDEZVOUS, "")
    assert len(requests(group, "open_link")) == 1
    busy.gpu_busy = False
    await group.until_all_ready()
    assert link(group).epoch == epoch
    assert not any(process.reserved_for for process in members(group))


@on_virtual_time
async def test_a_link_that_ends_while_it_waits_for_a_gpu_stops_asking_and_releases_the_others():
    group = await formed(*ROLES, links=links("nccl"))
    idle, _, busy = members(group)
    busy.gpu_busy = True
    group.coordinator.unlink(["trainer", "rollout"])
    await group.until(lambda: idle.reserved_for)
    group.container(0, "rollout").drain()
    await group.until(lambda: link(group).step is Step.WAITING)
    asked = len(requests(group, "reserve_gpu"))
    await asyncio.sleep(30)
    assert (idle.reserved_for, len(requests(group, "reserve_gpu"))) == (None, asked)
