"""A detached run in the status, which outlasts its coordinator."""

from dataclasses import replace

from kubecollective_worker.contracts.runs import RunReport
from tests.unit.world import World

RUNNING = RunReport("worker", "a1", "python train.py", "Running", began=1000.0)
FAILED = replace(RUNNING, state="Failed", ended=1060.0, exit_code=7, log_tail="\x1b[31moops")


def reporting(run, **fields):
    world = World.ready(**fields)
    assert world.status.runs is None
    world.coordinator.runs = (run,)
    return world.settle()


def test_how_a_run_ended_is_kept_while_the_group_is_idle_and_after_it_has_woken():
    world = reporting(RUNNING, idleSuspendSeconds=60)
    world.coordinator.runs = (FAILED,)
    world.coordinator.go_idle()
    (run,) = world.settle().status.runs
    assert (world.pods, run.state, run.exit_code, run.log_tail) == ([], "Failed", 7, "oops")
    world.wake()
    assert (world.settle().is_true("Ready"), world.status.runs) == (True, [run])


def test_a_run_is_lost_with_its_coordinator_but_not_while_that_is_only_silent():
    world = reporting(RUNNING)
    world.lose_contact()
    assert world.settle().status.runs[0].state == "Running"
    world.edit(suspend=True)
    (run,) = world.wait(600).settle().status.runs
    assert run.state == "Lost" and run.completion_time


def test_a_run_is_lost_when_the_coordinator_restarts():
    world = reporting(RUNNING)
    world.restart_coordinator()
    assert world.settle().status.runs[0].state == "Lost"


def test_a_report_cannot_add_a_run_for_a_role_that_the_group_lacks():
    assert reporting(replace(RUNNING, role="other")).status.runs is None
