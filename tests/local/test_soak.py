"""The soak passes a sound group, and catches each kind of finding that is planted in a real one.

`tests/unit/test_soak_checks.py` plants the other ways in which a report can be wrong.
"""

import os
import time
from dataclasses import replace

import pytest

from bench.soak import on_host, target, workload
from bench.soak.checks import BLAME, ERROR, HANG, HARM, OVERLAP, UNNOTICED, WRONG
from bench.soak.drivers import Driver, WarmDriver
from bench.soak.faults import BY_NAME, JOB, KILL_AGENT, WARM, Fault
from bench.soak.runner import Soak
from bench.soak.shared_folder import SharedFolder
from bench.soak.tally import Tally
from bench.soak.target import Limits

#: So long that a busy machine gives no finding.
PATIENT = Limits(report=60, hang=60, rendezvous=120)


def fault(name, step=0, group=WARM):
    """Rank 1 takes the action, and rank 0 any second one."""
    return Fault(BY_NAME[name], group, ranks=(1, 0), step=step)


@pytest.fixture(scope="class")
def driver(request, tmp_path_factory):
    group = request.cls.group
    shared = SharedFolder(tmp_path_factory.mktemp("soak") / group)
    with on_host.started(target.spec(group, PATIENT, replicas=1), shared, PATIENT) as running:
        driver = (WarmDriver if group == WARM else Driver)(running, shared, world_size=2)
        driver.steady_seconds = lambda _: 1.1  # A failure's time is given in whole seconds.
        yield driver


@pytest.fixture
def findings(driver, tmp_path, monkeypatch):
    """Deals faults, and returns how many findings of each kind they gave.

    `plant` is called just before each fault is injected.
    """
    records, inject = driver.shared.records, driver.inject
    of_other_tests = len(records())
    monkeypatch.setattr(driver.shared, "records", lambda since=0: records(of_other_tests + since))

    def deal(*faults, plant=None):
        limits = PATIENT
        if plant:
            monkeypatch.setattr(driver, "inject", lambda trial: (plant(), inject(trial))[1])
            limits = replace(PATIENT, report=0)  # No later report can make a planted fault right.
        tally = Tally(len(faults))
        numbered = [replace(each, number=time.monotonic_ns()) for each in faults]
        Soak(driver, tally, tmp_path, limits).run(numbered)
        assert tally.print_verdict() == (not tally.findings)
        return dict(tally.findings)

    return deal


def replace_calls(ranks, name, replacement, times=1):
    """Make the next calls of a torch.distributed function go to `replacement(ctx, real, *args)`."""

    def patch(ctx):
        import torch.distributed as dist

        real, left = getattr(dist, name), [times]

        def planted(*args, **options):
            if options:  # Only the runtime's own verification passes any.
                return real(*args, **options)
            left[0] -= 1
            if not left[0]:
                setattr(dist, name, real)
            return replacement(ctx, real, *args)

        setattr(dist, name, planted)

    ranks.run(patch, timeout=60)


class TestWarmGroup:
    group = WARM

    def test_a_group_that_recovers_rightly_passes(self, findings):
        assert not findings(fault("raise", 3), fault("kill", 7), fault("stale thread"))

    def test_a_call_that_outlives_a_harmless_strike_passes(self, driver, findings, monkeypatch):
        monkeypatch.setattr(driver.target, "strike", lambda *_: None)
        assert not findings(fault("kill operator"))

    def test_the_memory_probe_finds_the_agent_and_the_coordinator(self, driver):
        assert driver.target.kibibytes() > 20 << 10

    @pytest.mark.parametrize(
        ("name", "dealt"),
        [
            ("all_reduce", fault("raise", 0)),
            ("all_reduce", fault("raise", 1)),
            ("all_reduce", fault("kill", 1)),
            ("recv", fault("raise", 1)),
        ],
        ids=["in the clean call", "then raises", "then is killed", "in a message"],
    )
    def test_one_wrong_element_on_one_rank(self, driver, findings, name, dealt):
        def off_by_one(ctx, real, values, *peer):
            real(values, *peer)
            values[-1] += 1

        found = findings(
            dealt, plant=lambda: replace_calls(driver.client.rank(1), name, off_by_one)
        )
        assert found == {WRONG: 1}

    def test_a_call_that_returns_another_calls_result(self, driver, findings, monkeypatch):
        def plant():
            submit = driver.client.submit

            def with_another_salt(function, salt, *args, **options):
                return submit(function, salt + 1, *args, **options)

            monkeypatch.setattr(driver.client, "submit", with_another_salt)

        assert findings(fault("raise"), plant=plant) == {WRONG: 1}

    def test_a_call_that_returns_in_spite_of_its_fault(self, driver, findings):
        def sum_without_peers(ctx, real, values):
            values.fill_(int(values[0]) // (ctx.rank + 1) * 3)

        def plant():
            replace_calls(driver.client, "all_reduce", sum_without_peers, workload.STEPS)

        assert findings(fault("wrong size", 4), plant=plant) == {UNNOTICED: 1}

    @pytest.mark.parametrize("step", [4, 0], ids=["before the fault", "in the clean call"])
    def test_a_call_that_fails_of_something_else(self, driver, findings, step):
        def plant():
            replace_calls(driver.client.rank(1), "all_reduce", lambda *_: 1 / 0)

        assert findings(fault("raise", step), plant=plant) == {ERROR: 1}

    def test_a_status_that_names_another_rank(self, driver, findings):
        def kill_this_instead(ctx, pid):
            import os
            import signal

            def redirected(number):
                signal.raise_signal = real
                os.kill(pid, number)

            real, signal.raise_signal = signal.raise_signal, redirected

        def plant():
            innocent = driver.client.rank(0).run(lambda _: __import__("os").getpid())
            driver.client.rank(1).run(kill_this_instead, innocent)

        assert set(findings(fault("kill"), plant=plant)) == {BLAME}

    def test_a_call_that_hangs(self, driver, findings, monkeypatch):
        def plant():
            replace_calls(driver.client.rank(1), "all_reduce", lambda *_: time.sleep(600))

        recover = driver.recover
        monkeypatch.setattr(driver, "recover", lambda trial: recover(replace(trial, timeout=2)))
        assert findings(fault("raise"), plant=plant) == {HANG: 1}


class TestJob:
    group = JOB

    def test_a_job_that_recovers_rightly_passes(self, findings):
        assert not findings(fault(KILL_AGENT, group=JOB))

    def test_a_process_of_an_earlier_attempt_that_still_runs(self, driver, findings, monkeypatch):
        monkeypatch.setenv(workload.FOLDER_VARIABLE, str(driver.shared.path))
        epoch, locks = driver.target.statuses()[-1].epoch, []

        def plant():
            locks.append(workload.begin_attempt(workload.Rank(2, epoch)))

        try:
            assert findings(fault("kill", group=JOB), plant=plant) == {OVERLAP: 1}
        finally:
            os.close(locks.pop())

    def test_ranks_that_restart_when_the_operator_is_lost(self, driver, findings, monkeypatch):
        strike, recover = driver.target.strike, driver.recover
        monkeypatch.setattr(driver.target, "strike", lambda _, pod: strike(KILL_AGENT, pod))
        as_agent_loss = fault(KILL_AGENT, group=JOB)
        monkeypatch.setattr(driver, "recover", lambda t: recover(replace(t, fault=as_agent_loss)))
        assert set(findings(fault("kill operator", group=JOB), plant=lambda: None)) == {HARM}


@pytest.mark.slow
@pytest.mark.parametrize(("members", "group"), [("spare", WARM), ("spare", JOB), ("elastic", JOB)])
def test_a_role_whose_members_change_passes(members, group, tmp_path):
    fields, shared = target.MEMBERS[members], SharedFolder(tmp_path / group)
    spec = target.spec(group, PATIENT, ranksPerPod=1, **fields)
    with on_host.started(spec, shared, PATIENT) as running:
        driver = (WarmDriver if group == WARM else Driver)(
            running, shared, 2, fields.get("spares", 0)
        )
        tally = Tally(2)
        faults = [fault(KILL_AGENT, group=group), replace(fault("kill", group=group), number=2)]
        Soak(driver, tally, tmp_path, PATIENT).run(faults)
        assert (dict(tally.findings), len(tally.results)) == ({}, 2)
        assert len({str(status.workers[0].pods) for status in running.statuses()}) > 1
