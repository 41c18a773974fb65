"""Progress, stragglers, stalls and attempts, in a real coordinator on fake actors."""

import asyncio

import pytest

from kubecollective_worker.contracts import saved_logs
from kubecollective_worker.contracts.progress import CollectiveSeconds, SampledLine, Steps
from kubecollective_worker.contracts.protocol import MAX_ATTEMPTS, MAX_FAILURES, Step
from kubecollective_worker.contracts.streams import as_stderr
from tests.unit.coordinator.scripted_group import formed, job, role
from tests.unit.coordinator.virtual_time import now, on_virtual_time


def train(group, slow=None, resumed_at=0):
    """Every rank makes a step each second from now on. The others wait a fifth of it for `slow`."""
    start = now()

    def steps(rank):
        done, wait = int(now() - start) + 1, 0.1 if slow in (None, rank) else 0.3
        measured = CollectiveSeconds(wait, wait, wait, 0.8 if slow is None else 1.0, now() // 4 * 4)
        step = resumed_at + done
        return Steps(resumed_at, step, start, start + done, 1.0, done, step // 10 * 10, measured)

    for rank, process in enumerate(group.ranks()):
        process.steps = lambda rank=rank: steps(rank)
        process.samples = [SampledLine("/code/data.py:88", 0.2 * (rank == slow), 1, True)]


def straggler(group):
    return group.role().progress and group.role().progress.straggler


def stop_all(group, name="worker"):
    for process in group.ranks(name):
        process.idle_since = now()
        process.steps = process.progress(0).steps


@on_virtual_time
async def test_a_running_job_makes_one_report_a_minute_after_its_first_steps():
    group = await formed(job())
    train(group)
    assert await group.until(lambda: group.role().progress) < 5
    before = group.report.serial
    await asyncio.sleep(605)
    assert group.report.serial - before == 10
    assert (
        group.role().progress.step == group.role().attempts[-1].to_step == pytest.approx(605, abs=5)
    )


@on_virtual_time
async def test_a_rank_whose_step_time_is_not_known_yet_is_left_out_of_the_median():
    group = await formed(job())
    train(group)
    ranks = group.ranks()
    for late in ranks[len(ranks) // 2 :]:
        late.steps = Steps(0, 1, now(), now())
    await group.until(lambda: group.role().progress)
    assert group.role().progress.step_seconds == 1.0


@on_virtual_time
async def test_a_warm_group_that_has_trained_and_is_idle_makes_no_report():
    group = await formed(role())
    train(group, slow=1)
    await group.until(lambda: straggler(group))
    await asyncio.sleep(30)
    stop_all(group)
    await group.until(lambda: not straggler(group))
    before = group.report.serial
    await asyncio.sleep(1000)
    assert group.report.serial == before
    assert group.role().progress.step == group.ranks()[0].steps.step


@pytest.mark.parametrize("kind", [job, role])
@on_virtual_time
async def test_a_straggler_is_reported_at_once_with_its_place_and_until_it_ends(kind):
    group = await formed(kind())
    train(group)
    await asyncio.sleep(20)
    train(group, slow=3)
    assert await group.until(lambda: straggler(group)) < 8
    found = straggler(group)
    assert (found.rank, found.pod, found.node, found.at) == (3, "worker-1", "node-1", "data.py:88")
    assert found.slowdown == pytest.approx(0.25)
    await asyncio.sleep(200)
    assert straggler(group).since == found.since
    train(group)
    assert await group.until(lambda: not straggler(group)) < 8


@on_virtual_time
async def test_one_bad_measurement_names_nobody():
    group = await formed(job())
    await asyncio.sleep(4.01 - now() % 4)
    train(group, slow=1)
    await asyncio.sleep(3.98)
    train(group)
    await asyncio.sleep(100)
    assert not any(
        each.progress and each.progress.straggler for r in group.history for each in r.roles
    )


@on_virtual_time
async def test_a_rank_that_a_profile_slows_is_no_straggler():
    group = await formed(job())
    with group.coordinator.roles["worker"].training.profiling():
        train(group, slow=1)
        await asyncio.sleep(60)
    await asyncio.sleep(5)
    train(group)
    await asyncio.sleep(5)
    assert not straggler(group)
    train(group, slow=1)
    assert await group.until(lambda: straggler(group)) < 10


@on_virtual_time
async def test_a_straggler_goes_with_its_attempt():
    group = await formed(job())
    train(group, slow=3)
    await group.until(lambda: straggler(group))
    group.ranks()[0].die(code=1)
    await group.until_formed_again()
    assert not straggler(group)


@on_virtual_time
async def test_a_stall_is_only_reported_by_default_and_ends_with_the_next_step():
    group = await formed(job())
    stop_all(group)
    assert 120 <= await group.until(lambda: group.role().progress, 200) < 124
    assert "rank 0 at train.py:0; rank 1 at train.py:1" in group.role().progress.stall.message
    await asyncio.sleep(2000)
    assert (group.role().step, group.failure()) == (Step.READY, None)
    group.ranks()[2].idle_since = None
    assert await group.until(lambda: not group.role().progress.stall) < 3


@on_virtual_time
async def test_a_stall_is_a_failure_of_no_rank_after_its_timeout():
    group = await formed(job(), stall_seconds=60)
    stop_all(group)
    assert 30 <= await group.until(lambda: group.role().progress) < 34
    assert 26 <= await group.until_formed_again() < 34
    assert group.failure() == ("NoProgress", None, 1)
    assert "for 60 s: rank 0 at train.py:0" in group.report.last_failure.message
    assert not group.role().progress.stall


@on_virtual_time
async def test_a_stall_in_which_ranks_wait_for_another_is_a_hang_of_that_one():
    group = await formed(job(), stall_seconds=60)
    stop_all(group)
    group.hang(absent_rank=2)
    await group.until_formed_again()
    assert group.failure() == ("Hang", 2, 1)


@on_virtual_time
async def test_roles_stall_only_together_and_that_is_one_failure():
    group = await formed(job("server"), job(), stall_seconds=60)
    train(group)
    stop_all(group, "server")
    await asyncio.sleep(500)
    assert group.failure() is None
    stop_all(group)
    await group.until_formed_again("server")
    await asyncio.sleep(30)
    assert (group.failure(), group.report.last_failure.role) == (("NoProgress", None, 1), "worker")


@on_virtual_time
async def test_a_warm_group_never_stalls():
    group = await formed(role(), stall_seconds=60)
    stop_all(group)
    await asyncio.sleep(1000)
    assert (group.failure(), group.role().progress) == (None, None)


@on_virtual_time
async def test_an_attempt_has_its_last_step_and_the_next_is_told_the_last_save():
    group = await formed(job(saved_step=5))
    assert group.ranks()[0].launch.saved_step == 5
    train(group, resumed_at=5)
    await asyncio.sleep(30.5)
    group.ranks()[1].die(code=1)
    await group.until_formed_again()
    first, second = group.role().attempts
    assert (first.from_step, first.to_step, first.outcome) == (5, 36, "NonZeroExit")
    assert (second.ended, group.ranks()[0].launch.saved_step) == (0, 30)


def saved(group, attempt):
    return saved_logs.unpack(
        group.coordinator.roles["worker"].training.attempts.logs[attempt.epoch]
    )


@on_virtual_time
async def test_an_attempts_log_is_bounded_and_has_the_failed_rank_first():
    group = await formed(job(replicas=20))
    for rank, process in enumerate(group.ranks()):
        process.output = b"a line of output\n" * 10_000 + as_stderr(b"last of %d\n" % rank)
    group.ranks()[33].die(code=1)
    await group.until_formed_again()
    logs = saved(group, group.role().attempts[0])
    assert [log.rank for log in logs] == [33, *range(16)]
    assert all(log.text.endswith(f"output\nlast of {log.rank}\n") for log in logs)
    assert logs[0].text.startswith("(earlier output is left out)\na line of output\n")
    assert 60_000 < len(logs[0].text) < sum(len(log.text) for log in logs) < 160 << 10


@on_virtual_time
async def test_a_pod_that_does_not_answer_holds_up_neither_the_log_nor_the_end():
    group = await formed(job())
    group.ranks()[0].output = b"hello\n"
    for process in group.ranks():
        process.die(code=0)
    await group.until_step(Step.SUCCEEDED)
    group.container(1).set_reachable(False)
    assert await group.until(lambda: group.role().attempts[0].has_log) < 12
    assert [log.text for log in saved(group, group.role().attempts[0])] == ["hello\n"]


@on_virtual_time
async def test_only_the_last_attempts_failures_and_logs_are_kept():
    group = await formed(job(), charge_limit=100)
    for _ in range(15):
        await asyncio.sleep(15)
        group.ranks()[1].output = b"oops\n"
        group.ranks()[1].die(code=1, log_tail="oops")
        await group.until_formed_again()
    assert [each.epoch for each in group.role().attempts] == list(range(17 - MAX_ATTEMPTS, 17))
    assert [failure.log_tail for failure in group.report.failures] == [""] * MAX_FAILURES
    assert len(group.coordinator.roles["worker"].training.attempts.logs) == MAX_ATTEMPTS - 1
