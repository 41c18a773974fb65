"""Goodput, lost seconds and the timeline, against a job whose every second is known."""

import random
from dataclasses import replace

import pytest

from kubecollective.api.timeline import Timeline
from kubecollective_operator.plan.actions import DeleteCluster, SaveLog
from kubecollective_operator.plan.saving_logs import FIRST_ATTEMPTS
from kubecollective_worker.contracts.protocol import (
    AttemptReport,
    ProgressReport,
    StallReport,
    StragglerReport,
)
from tests.unit import builders
from tests.unit.builders import JOB, WARM
from tests.unit.world import World

STEP_SECONDS = 2


class Job:
    """Plays the coordinator's record of a job, in a `World`."""

    def __init__(self, role=JOB, **fields):
        self.world = World.ready(role, recovery={"maxRestarts": 1000}, **fields)
        self.start = self.world.now
        self.begin()

    def begin(self, formation=0):
        world = self.world.settle()
        attempt = AttemptReport(world.status.epoch, world.now, world.now + formation)
        world.coordinator.attempts = (*world.coordinator.attempts[-9:], attempt)
        world.wait(formation)

    def train(self, startup, from_step, steps, pauses=0):
        first = self.world.now + startup
        self.world.now = first + steps * STEP_SECONDS + pauses
        self._change(
            from_step=from_step,
            to_step=from_step + steps,
            first_step_began=first,
            last_step_ended=self.world.now,
            training_seconds=steps * STEP_SECONDS,
        )
        self.report(step=from_step + steps, step_seconds=STEP_SECONDS)

    def report(self, **fields):
        self.world.coordinator.progress = ProgressReport(self.world.now, **fields)
        self.world.settle()

    def fail(self, after=0, **fields):
        self.world.now += after - 2
        self.world.fail_rank()
        self._change(ended=self.world.now, outcome="RankDied", **fields)
        self.world.settle()
        self.world.now += 0.5

    def restart(self, formation=1):
        while self.world.status.phase != "Ready":
            self.world.wait(0.5)
        self.begin(formation)

    def finish(self, **fields):
        self.world.finish_job()
        self._change(ended=self.world.now, outcome="Succeeded", **fields)
        self.world.settle()

    @property
    def spent(self):
        total = Timeline(self.world.status.history, "worker", self.world.now).total
        return {name: round(seconds, 1) for name, seconds in total if round(seconds, 1)}

    @property
    def lost(self):
        return [failure.lost_seconds for failure in self.world.status.failures]

    def _change(self, **fields):
        *earlier, last = self.world.coordinator.attempts
        self.world.coordinator.attempts = (*earlier, replace(last, **fields))


def test_a_failure_costs_the_hang_the_restart_and_the_steps_since_the_checkpoint():
    job = Job()
    job.train(startup=10, from_step=0, steps=50, pauses=7)
    job.fail(after=30)
    job.restart(formation=1)
    assert job.lost == [None], "Ready is not yet training"
    job.train(startup=10, from_step=40, steps=60)
    assert job.lost == [10 * STEP_SECONDS + 30 + 0.5 + 1 + 10]
    job.finish()
    assert job.spent == {
        "pods": 0.5,
        "formation": 1,
        "startup": 20,
        "training": 200,
        "redone": 20,
        "pauses": 7,
        "other": 30,
    }
    progress = job.world.status.progress
    assert (progress.step, progress.goodput_percent) == (100, round(100 * 200 / 278.5))


def test_a_pause_after_the_checkpoint_is_lost_too():
    job = Job()
    job.train(startup=10, from_step=0, steps=50, pauses=60)
    job.fail(saved_step=40, saved_step_ended=job.start + 10 + 40 * STEP_SECONDS)
    job.restart(formation=1)
    job.train(startup=10, from_step=40, steps=5)
    assert job.lost == [60 + 10 * STEP_SECONDS + 0.5 + 1 + 10]


def test_failures_with_no_step_between_them_share_the_loss():
    job = Job()
    job.train(startup=10, from_step=0, steps=50)
    last_step = job.world.now
    for after in (3, 5):
        job.fail(after)
        job.restart()
    resumed = job.world.now + 10
    job.train(startup=10, from_step=50, steps=5)
    assert sum(job.lost) == resumed - last_step
    assert job.lost[1] == 3 + 0.5 + 1 + 5


def test_a_job_that_starts_from_nothing_loses_all_of_its_steps():
    job = Job()
    job.train(startup=10, from_step=0, steps=50)
    job.fail()
    job.restart()
    job.train(startup=10, from_step=0, steps=5)
    assert (job.spent["training"], job.spent["redone"], job.lost) == (10, 100, [111.5])


def test_a_warm_group_loses_the_time_until_it_is_ready_and_has_no_goodput():
    job = Job(WARM)
    job.report(step=12, step_seconds=1)
    job.fail(after=100)
    job.restart(formation=3)
    assert (job.lost, job.world.status.progress.goodput_percent) == ([3.5], None)


def test_steps_that_a_lost_coordinator_never_reported_are_not_lost_time():
    job = Job()
    job.train(startup=10, from_step=0, steps=50)
    job.world.now += 25 * STEP_SECONDS
    job.world.restart_coordinator()
    job.world.settle()
    (lost,) = job.world.status.history.attempts
    assert lost.outcome == "CoordinatorRestarted"
    crash = job.world.now
    job.restart()
    resumed = job.world.now + 10
    job.train(startup=10, from_step=70, steps=5)
    assert job.spent["training"] == 75 * STEP_SECONDS
    assert job.lost == [resumed - crash + 5 * STEP_SECONDS]


def test_the_next_coordinator_is_told_the_last_save():
    job = Job()
    job.train(startup=10, from_step=0, steps=50)
    job._change(saved_step=40)
    job.world.settle()
    assert job.world.coordinator.state.desired.roles[0].saved_step == 0
    job.world.restart_coordinator()
    job.restart()
    assert job.world.coordinator.state.desired.roles[0].saved_step == 40


def test_time_while_suspended_is_shown_but_is_not_held_against_goodput():
    job = Job()
    job.train(startup=0, from_step=0, steps=500)
    job.world.edit(JOB, recovery={"maxRestarts": 1000}, suspend=True)
    job.world.settle().wait(5000)
    job.world.edit(JOB, recovery={"maxRestarts": 1000})
    job.world.settle()
    job.restart(formation=0)
    job.train(startup=0, from_step=500, steps=500)
    assert job.spent["queue"] == 5000
    assert job.world.status.progress.goodput_percent == 100


@pytest.mark.parametrize("seed", range(5))
def test_every_second_is_counted_once_however_many_attempts_there_are(seed):
    rng, job, step = random.Random(seed), Job(), 0
    for _ in range(25):
        if rng.random() < 0.7:
            resumed = step // 10 * 10
            job.train(rng.randint(1, 20), resumed, steps := rng.randint(1, 40), rng.randint(0, 9))
            step = resumed + steps
        job.fail(after=rng.randint(1, 50))
        job.restart()
    job.train(5, step // 10 * 10, 10)
    status = job.world.status
    assert sum(job.spent.values()) == pytest.approx(job.world.now - job.start, abs=0.5)
    assert job.spent["training"] == pytest.approx(status.progress.step * STEP_SECONDS, abs=0.5)
    assert (len(status.history.attempts), status.history.earlier[0].count) == (10, 16)
    assert len(job.lost) == 10 and all(job.lost)
    assert not any(failure.log_tail for failure in status.failures)


def test_failures_that_came_while_the_operator_was_down_are_listed():
    world = World.ready(JOB)
    earlier = builders.failure("NonZeroExit", rank=0, time=world.now + 1)
    world.fail_rank()
    world.coordinator.failures = (earlier, world.coordinator.state.last_failure)
    failures = world.settle().status.failures
    assert [(each.reason, each.rank) for each in failures] == [("RankDied", 1), ("NonZeroExit", 0)]


def test_time_alone_changes_no_status():
    job = Job()
    job.train(startup=10, from_step=0, steps=50)
    written = len(job.world.statuses)
    job.world.wait(50).wait(5000)
    assert len(job.world.statuses) == written


def test_a_straggler_and_a_stall_have_an_event_when_they_come_and_when_they_go():
    job = Job()
    slow = StragglerReport(3, "pod-1", "node-1", 0.22, job.world.now, "data.py:88")
    job.world.events.clear()
    job.report(step=5, straggler=slow)
    job.report(step=50, straggler=replace(slow, slowdown=0.3))
    assert job.world.status.progress.straggler.slowdown_percent == 30
    job.report(step=60, stall=StallReport(job.world.now, "No rank \x1b[31mmoves"))
    job.report(step=70)
    assert [(event.reason, event.warning) for event in job.world.events] == [
        *(("Straggler", True), ("StragglerEnded", False), ("Stall", True), ("StallEnded", False))
    ]
    assert job.world.events[0].message == (
        "Rank 3 of role worker, in pod pod-1 on node node-1, makes each step 22% longer. "
        "It spends the time at data.py:88."
    )
    assert job.world.events[2].message == "No rank moves"


def test_a_stall_that_takes_the_place_of_another_has_an_event():
    job = Job()
    job.world.events.clear()
    for age, message in [(120, "No rank moves"), (0, "At a breakpoint"), (0, "And another rank")]:
        job.report(step=60, stall=StallReport(1_000_000 - age, message))
    assert [event.message for event in job.world.events] == ["No rank moves", "At a breakpoint"]


def test_a_straggler_does_not_outlive_its_coordinator():
    job = Job()
    job.report(step=5, straggler=StragglerReport(3, "pod-1", "node-1", 0.22, job.world.now))
    job.world.restart_coordinator()
    assert job.world.settle().status.progress.straggler is None


@pytest.mark.parametrize("accepted", [True, False])
def test_the_pods_stay_until_the_log_is_saved_or_refused(accepted):
    job = Job()
    job.finish(has_log=True)
    world = job.world
    assert world.actions_of(SaveLog)[0] == SaveLog(1, "demo-log-group-ui-1")
    assert not world.actions_of(DeleteCluster)
    world.coordinator.logs[1] = accepted
    assert not world.settle().pods
    assert [log.epoch for log in world.status.history.saved_logs] == [1] * accepted


def test_a_log_that_cannot_be_fetched_does_not_keep_the_gpus():
    job = Job()
    job.finish(has_log=True)
    assert not job.world.wait(job.world.group.spec.timeouts.teardown_seconds + 15).pods


def test_the_first_attempts_logs_are_saved_at_once_and_the_last_ones_at_the_end():
    job = Job()

    def save():
        job.world.coordinator.logs |= {each.epoch: True for each in job.world.actions_of(SaveLog)}
        return [log.epoch for log in job.world.settle().status.history.saved_logs]

    for _ in range(30):
        job.fail(after=20, has_log=True)
        job.restart()
        saved = save()
    assert saved == list(range(1, FIRST_ATTEMPTS + 1))
    job.finish(has_log=True)
    assert save() == saved + list(range(22, 32))
