"""The coordinator's state machine: its rules one by one, then under events in any order."""

import random
from dataclasses import replace

import pytest

from kubecollective_worker.contracts.heartbeat import Fault, RankExit
from kubecollective_worker.contracts.protocol import Step
from kubecollective_worker.coordinator import diagnosis, state_machine
from kubecollective_worker.coordinator.state_machine import (
    FINAL,
    FORMING,
    LIVE,
    Configured,
    Diagnosed,
    Done,
    EpochBroken,
    LinkBroken,
    LinkFormed,
    MembershipChanged,
    Reset,
    Tick,
)
from tests.unit.builders import desired, desired_link, desired_role, failure

JOB = desired_role(command=("python", "train.py"))


class Run:
    """A machine whose pods have all joined. Every event goes through the safety rules."""

    def __init__(self, *roles, **fields):
        self.state, self.now = state_machine.State(), 0.0
        #: The memberships on which each role has passed a verification, and in which epoch last.
        self._verified = {}
        self.send(Configured(desired(*roles, **fields)))
        for name in self.state.roles:
            self.send(MembershipChanged(name, "first"))

    @property
    def role(self):
        return self.state.roles["worker"]

    def send(self, event):
        before, self.state = self.state, state_machine.advance(self.state, event, self.now)
        self._check(before, event, self.state)

    def form(self):
        """Do the work of each step, and return the steps that there were."""
        steps = []
        for name in self.state.roles:
            while (role := self.state.roles[name]).step in FORMING:
                steps.append(role.step)
                self.send(Done(name, role.epoch, role.step))
        for name, link in self.state.links.items():
            self.send(LinkFormed(name, link.epoch, "10.0.0.2:6"))
        return steps

    def fail(self, cause=None, counts_as_restart=True):
        self.send(EpochBroken("worker", self.role.epoch))
        self.send(Diagnosed("worker", self.role.epoch, cause or failure(), counts_as_restart))

    def wait(self, seconds):
        self.now += seconds
        self.send(Tick())

    def _check(self, before, event, after):
        granted = range(after.desired.first_epoch, after.desired.epoch_limit + 1)
        counts = isinstance(event, Diagnosed) and event.counts_as_restart
        assert before.counted_restarts <= after.counted_restarts <= before.counted_restarts + counts
        assert after.counted_restarts <= max(before.counted_restarts, after.desired.charge_limit)
        epochs = [
            each.epoch for each in (*after.roles.values(), *after.links.values()) if each.epoch
        ]
        assert len(set(epochs)) == len(epochs)
        assert max(epochs, default=0) == after.epoch
        for name, role in after.roles.items():
            old = before.roles.get(name, state_machine.RoleState())
            if role.epoch != old.epoch:
                assert role.epoch in granted and role.epoch > before.epoch
                assert self.now >= role.not_before
            elif old.step not in LIVE:
                assert role.step not in LIVE, "an epoch that was over has come back"
            elif role.step in LIVE:
                assert role.membership == old.membership, "the pods changed within an epoch"
            if old.step is Step.VERIFYING and event == Done(name, old.epoch, old.step):
                self._verified[name] = (old.membership, old.epoch)
            if role.step is Step.READY:
                membership, epoch = self._verified[name]
                assert membership == role.membership != ""
                assert epoch == role.epoch or state_machine.desired_role(after, name).command
            assert old.step not in FINAL or role.step in FINAL
        for wanted in after.desired.links:
            link = after.links[wanted.name]
            if link.step is not Step.WAITING:
                assert link.epoch in granted
                for role in (after.roles[member.role] for member in wanted.members):
                    assert role.step in (Step.LAUNCHING, Step.READY)
                    assert role.epoch < link.epoch, "a link has outlived a formation of its role"


def test_a_role_forms_in_order_in_the_first_epoch_that_it_was_granted():
    run = Run(first_epoch=41)
    assert run.form() == list(FORMING)
    assert (run.role.step, run.role.epoch) == (Step.READY, 41)


def test_a_role_waits_when_its_epochs_are_used_up_and_goes_on_with_more():
    run = Run(epoch_limit=1)
    run.fail()
    assert run.role.step is Step.WAITING
    run.send(Configured(desired(epoch_limit=2)))
    assert (run.role.step, run.role.epoch) == (Step.PREPARING, 2)


@pytest.mark.parametrize(
    "late",
    [Done("worker", 1, Step.PREPARING), EpochBroken("worker", 1), EpochBroken("nobody", 2)],
    ids=repr,
)
def test_an_event_of_an_older_epoch_or_another_role_changes_nothing(late):
    run = Run()
    run.fail()
    before = run.state
    run.send(late)
    assert run.state == before


def test_failures_in_a_row_back_off_and_a_steady_time_ends_that():
    run, delays = Run(charge_limit=100), []
    for _ in range(8):
        run.form()
        run.fail()
        delays.append(run.role.not_before - run.now)
        run.wait(delays[-1])
    assert delays == [0, 1, 2, 4, 8, 16, 30, 30]
    run.form()
    run.wait(state_machine.STEADY_SECONDS)
    run.fail()
    assert run.role.step is Step.PREPARING


def test_a_reset_skips_the_back_off_replaces_the_processes_and_costs_nothing():
    run = Run()
    run.fail()
    run.fail()
    run.send(Reset("worker"))
    assert (run.role.step, run.role.replace_processes, run.state.counted_restarts) == (
        Step.PREPARING,
        True,
        2,
    )
    run.form()
    assert not run.role.replace_processes


def test_a_reset_during_a_diagnosis_does_not_lose_the_failure():
    run = Run()
    run.send(EpochBroken("worker", 1))
    run.send(Reset("worker"))
    run.send(Diagnosed("worker", 1, failure(), True))
    assert (run.state.last_failure, run.role.replace_processes) == (failure(), True)


def test_a_job_is_verified_again_only_on_other_pods():
    run = Run(JOB)
    run.form()
    run.fail(counts_as_restart=False)
    assert run.form() == [Step.LAUNCHING]
    run.send(MembershipChanged("worker", "second"))
    run.send(Diagnosed("worker", run.role.epoch, None))
    assert run.form() == list(FORMING)


@pytest.mark.parametrize(("limit", "step"), [(1, Step.READY), (0, Step.FAILED)])
def test_one_roles_failure_leaves_the_others_alone_unless_it_is_the_last(limit, step):
    run = Run(desired_role(), desired_role("other"), charge_limit=limit)
    run.form()
    run.fail()
    assert (run.state.roles["other"].step, run.state.roles["other"].epoch) == (step, 2)


def random_event(chance, state):
    name = chance.choice(list(state.roles))
    role = state.roles[name]
    epoch = role.epoch if chance.random() < 0.85 else chance.randint(0, state.epoch + 1)
    cause = chance.choice([None, failure(), failure(exit_code=chance.randint(1, 50))])
    more = replace(state.desired, epoch_limit=state.desired.epoch_limit + 3)
    events = {
        Done(name, epoch, role.step): 1 if role.step is Step.READY else 50,
        Done(name, epoch, chance.choice([*FORMING, Step.STOPPING])): 5,
        EpochBroken(name, epoch): 6,
        Diagnosed(name, epoch, cause, chance.random() < 0.5): 15,
        MembershipChanged(name, chance.choice(["", "first", "first", "second"])): 5,
        Reset(name): 3,
        Configured(more): 3,
        Tick(): 5,
    }
    for link_name, link in state.links.items():
        epoch = chance.choice([link.epoch, link.epoch, epoch])
        events[LinkFormed(link_name, epoch, "10.0.0.2:6")] = 10
        events[LinkBroken(link_name, epoch, chance.choice(["", "it timed out"]))] = 3
    return chance.choices(list(events), list(events.values()))[0]


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_events_is_safe_and_once_faults_end_every_role_is_ready_or_finished(seed):
    chance = random.Random(seed)
    a, b = desired_role("a"), desired_role("b")
    roles = chance.choice([[JOB], [a], [a, b], [JOB, a, b]])
    run = Run(
        *roles,
        links=(desired_link("a", "b"),) if b in roles else (),
        epoch_limit=5,
        charge_limit=chance.choice([3, 1000]),
        fail_on_exit_codes=(2,),
    )
    for _ in range(300):
        run.now += chance.choice([0, 0, 0.1, 5])
        run.send(random_event(chance, run.state))

    run.send(Configured(replace(run.state.desired, epoch_limit=10_000)))
    for name in run.state.roles:
        run.send(MembershipChanged(name, "last"))
        run.send(Diagnosed(name, run.state.roles[name].epoch, None))
    run.wait(state_machine.LONGEST_BACKOFF)
    run.form()
    steps = {role.step for role in run.state.roles.values()} - {Step.SUCCEEDED}
    assert steps in ({Step.READY}, {Step.FAILED}, set())
    if all(run.state.roles[name].step is Step.READY for name in run.state.roles):
        assert all(link.step is Step.READY for link in run.state.links.values())

    run.send(Configured(replace(run.state.desired, stop=True)))
    for _ in range(20):
        run.send(random_event(chance, run.state))
    for name, role in run.state.roles.items():
        run.send(Done(name, role.epoch, Step.STOPPING))
    assert {role.step for role in run.state.roles.values()} == {Step.STOPPED}


@pytest.mark.parametrize(("replicas", "size"), [(1, 2), (7, 3), (512, 8), (4096, 1), (1, 4096)])
def test_one_rank_of_thousands_is_named_whenever_its_exit_arrives_and_counted_once(replicas, size):
    chance = random.Random(replicas)
    role = desired_role(replicas=replicas, ranks_per_pod=size, command=JOB.command)
    run = Run(role)
    run.form()
    culprit = chance.randrange(replicas * size)

    def exit_of(rank):
        fault = Fault.OWN if rank == culprit else Fault.PEER
        # The clocks of the pods disagree, so a rank with a peer error may seem to have died first.
        return RankExit(rank, rank, chance.random(), code=1, fault=fault)

    exits = {pod: tuple(exit_of(pod.first_rank + n) for n in range(size)) for pod in role.pods}
    arrives_in_round = {pod: chance.randrange(4) for pod in role.pods}
    for turn in range(4):
        received = {pod: exits[pod] for pod in role.pods if arrives_in_round[pod] <= turn}
        pods = [diagnosis.PodEvidence(pod, exits=received.get(pod, ())) for pod in role.pods]
        run.send(EpochBroken("worker", 1))
        evidence = diagnosis.Evidence("worker", pods)
        if not diagnosis.only_peer_errors(evidence) and (
            found := diagnosis.likeliest_cause(evidence)
        ):
            run.send(Diagnosed("worker", 1, found.failure, found.counts_as_restart))
    named = run.state.last_failure
    assert (named.rank, named.pod) == (culprit, role.pods[culprit // size].name)
    run.form()
    assert (run.state.counted_restarts, run.role.step, run.role.epoch) == (1, Step.READY, 2)
