"""The coordinator on fake actors, under faults and calls that a seed chooses and times."""

import asyncio
import itertools
import random

import pytest

from kubecollective_worker.contracts.calls import ResultKind
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import DesiredLink, DesiredMember, Step
from kubecollective_worker.coordinator.container_actors import ContainerActors
from kubecollective_worker.coordinator.link_runner import LinkRunner
from kubecollective_worker.coordinator.role_runner import RoleRunner
from kubecollective_worker.coordinator.state_machine import Reset
from tests.unit.coordinator.fake_actors import BLOCK, FakeRank
from tests.unit.coordinator.fake_agent import FakeAgent
from tests.unit.coordinator.scripted_group import ScriptedGroup, job, role
from tests.unit.coordinator.virtual_time import on_virtual_time

FAULTS = ["kill", "kill", "restart", "cut", "evict", "hang", "raise", "block", "reset", "resize"]


def inject_one(group, chance):
    """Inject a fault into a random role, whatever step it is at."""
    spec = chance.choice(group.desired.roles)
    name, index = spec.name, chance.randrange(spec.replicas)
    rank = chance.randrange(spec.replicas * spec.ranks_per_pod)
    container, later = group.container(index, name), asyncio.get_running_loop().call_later
    match chance.choice(FAULTS):
        case "kill":
            jobs = [p for p in group.live_processes() if p.container is container]
            if targets := container.live_actors + jobs:
                chance.choice(targets).die()
        case "restart":
            group.restart_container(index, name)
        case "cut":
            container.set_reachable(False)
            later(chance.choice([3, 12, 30]), container.set_reachable, True)
        case "evict":
            container.drain()
            later(chance.choice([0, 2]), container.crash)
            group.replace_pod(index, name)
        case "hang":
            group.hang(rank, name)
        case "raise":
            method = chance.choice(["join", "verify", "enter", "join_link"])
            group.inject(method, rank, FormationError("RendezvousFailed", "no route"), name=name)
        case "block":  # Not in `enter`: the constructor of a user's actor has no timeout.
            group.inject(chance.choice(["join", "verify", "join_link"]), rank, BLOCK, name=name)
        case "reset":
            group.coordinator.send(Reset(name))
        case "resize":
            group.resize(chance.choice([1, 2, 3]), name)


def check_history(group):
    for before, after in itertools.pairwise(group.history):
        assert after.serial == before.serial + 1
        assert after.epoch >= before.epoch
        assert after.charged - before.charged in (0, 1)
        assert after.charged == before.charged or after.last_failure != before.last_failure
    for report in group.history:
        assert all(each.joined for each in report.roles if each.step is Step.READY)


def check_healed(group):
    """Each rank has one live process, of this epoch, and no other process is left behind."""
    wanted = set()
    for spec in group.desired.roles:
        ranks = group.ranks(spec.name)
        assert [p.info.rank for p in ranks] == list(range(spec.replicas * spec.ranks_per_pod))
        wanted.update(ranks)
        for index in range(spec.replicas):
            container = group.container(index, spec.name)
            assert ranks[index * spec.ranks_per_pod].container is container
            assert sum(isinstance(actor, FakeAgent) for actor in container.live_actors) == 1
            standbys = group.standbys(index, spec.name)
            assert len(standbys) <= (0 if spec.command else spec.ranks_per_pod)
            wanted.update(standbys)
    assert set(group.live_processes()) == wanted
    (link,) = group.report.links
    for process in (group.ranks("a")[0], *group.ranks("b")):
        assert process.links[link.name]["epoch"] == link.epoch
    assert not any(p.reserved_for for p in wanted if isinstance(p, FakeRank))


@on_virtual_time
async def run_with_faults(seed):
    chance = random.Random(seed)
    random.seed(seed)  # A link draws its pauses from this.
    a, b, link = (chance.choice(["gloo", "nccl"]) for _ in range(3))
    group = ScriptedGroup(
        role("a", a),
        role("b", b, ranks_per_pod=1),
        job("job", backend=a),
        links=(DesiredLink("ab", link, (DesiredMember("a", (0,)), DesiredMember("b"))),),
        charge_limit=1000,
        rendezvous_seconds=10,
        hang_seconds=10,
        standby=chance.random() < 0.8,
    )
    calls = {}
    for number in range(25):
        # Half of the faults come in the middle of a formation or a call.
        if chance.random() < 0.5:
            step = chance.choice([Step.PREPARING, Step.RENDEZVOUS, Step.VERIFYING, Step.LAUNCHING])
            await group.runtime.until(lambda s=step: s in [r.step for r in group.report.roles], 5)
        else:
            await asyncio.sleep(chance.choice([0, 1, 5]))
        calls[b"%d" % number] = group.call(b"%d" % number, name=chance.choice("ab"))
        await asyncio.sleep(chance.uniform(0, 0.004))
        inject_one(group, chance)

    group.runtime.faults.clear()
    await asyncio.sleep(45)  # Every cut is mended by now, and every hang has been noticed.
    await group.until_all_ready()
    await asyncio.sleep(1)
    check_history(group)
    check_healed(group)
    for payload, answer in calls.items():
        result = answer.result()
        assert result.kind is not ResultKind.DONE or all(
            value == b"%d:%s" % (rank, payload) for rank, value in enumerate(result.values)
        )
    sent = [(call.args[2].payload, call.actor.info.rank) for call in group.calls("execute")]
    assert len(sent) == len(set(sent)), "a call was sent to a rank twice"
    assert (await group.call(name="a")).kind is ResultKind.DONE

    await group.coordinator.stop()
    assert group.live_processes() == []


@pytest.mark.parametrize("seed", range(12))
def test_once_the_faults_end_the_group_is_whole_and_no_process_is_left_behind(seed):
    run_with_faults(seed)


async def _drop_without_killing(self, local_rank):
    self.ranks.pop(local_rank, None)


async def _reuse_without_leaving(self, process, epoch, seconds=0):
    return True


PLANTED = {
    "a replaced process is not killed": (ContainerActors, "kill_rank", _drop_without_killing),
    "a rank does not leave its epoch": (ContainerActors, "_leave", _reuse_without_leaving),
    "a rank's exit goes unnoticed": (RoleRunner, "_check_ranks", lambda *_: None),
    "a link never forms": (LinkRunner, "_form", lambda *_: asyncio.sleep(0)),
}


@pytest.mark.parametrize(("owner", "method", "bug"), PLANTED.values(), ids=PLANTED)
def test_the_random_faults_find_a_planted_bug(owner, method, bug, monkeypatch):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError):
        for seed in range(12):
            run_with_faults(seed)
