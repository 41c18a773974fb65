"""The soak's verdict, its deadlines and its memory check, with a scripted group."""

import threading
from types import SimpleNamespace

import pytest

from bench.soak import checks, processes, runner, tally, workload
from bench.soak.faults import BY_NAME, Fault
from bench.soak.runner import MEMORY_FAULTS, Soak
from bench.soak.shared_folder import SharedFolder
from bench.soak.tally import Tally
from bench.soak.target import Limits
from bench.soak.workload import Record
from tests.unit.test_soak_checks import READY

RESETS = [Fault(BY_NAME["reset"], number=number + 1) for number in range(MEMORY_FAULTS)]


@pytest.fixture
def soak(tmp_path):
    """A soak of `RESETS`, against a group that recovers at once and holds 100 MiB."""
    target = SimpleNamespace(
        statuses=lambda: [READY],
        events=lambda: None,
        restart_delay=lambda: 0,
        kibibytes=lambda: 100 << 10,
        save_logs=lambda _: None,
    )
    worked = Record(workload.ROUND, READY.epoch, 0, 0.0)
    driver = SimpleNamespace(
        target=target,
        shared=SharedFolder(tmp_path / "warm"),
        start=lambda _: worked,
        is_whole=lambda status: status.phase == "Ready",
        steady_seconds=lambda _: 0,
        inject=lambda _: None,
        recover=lambda _: worked,
    )
    return Soak(driver, Tally(len(RESETS)), tmp_path)


def passes(soak):
    soak.run(RESETS)
    return soak.tally.print_verdict()


def test_a_sound_group_passes(soak, capsys):
    assert passes(soak)
    assert "met    8 of 8 faults: 0 wrong results, 0 hangs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stuck", "step"),
    [
        ("start", "starting"),
        ("inject", "the fault"),
        ("recover", "the recovery"),
        ("kibibytes", "measuring memory"),
    ],
)
def test_a_step_that_ignores_its_timeout_is_a_hang(soak, stuck, step, monkeypatch):
    released, take_step = threading.Event(), soak._step
    owner = soak.driver.target if stuck == "kibibytes" else soak.driver
    monkeypatch.setattr(owner, stuck, lambda *_: released.wait())
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 0)
    soak._step = lambda name, action, timeout: take_step(name, action, 0 if name == step else 60)
    try:
        assert not passes(soak)
    finally:
        released.set()
    assert set(soak.tally.findings) == {checks.HANG}


def test_a_status_that_never_catches_up_with_the_ranks_is_a_hang_and_ends_the_soak(soak, capsys):
    soak.driver.recover = lambda _: Record(workload.ROUND, READY.epoch + 1, 0, 0.0)
    soak.limits = Limits(step=1)
    assert not passes(soak)
    assert soak.tally.findings == {checks.HANG: 1}
    assert "MISSED 0 of 8 faults" in capsys.readouterr().out


def test_a_finding_leaves_its_evidence_under_the_faults_number(soak, tmp_path):
    soak.driver.inject = lambda trial: 1 / 0 if trial.fault.number == 3 else None
    assert not passes(soak)
    assert soak.tally.findings == {checks.ERROR: 1}
    assert "ZeroDivisionError" in (tmp_path / "0003-warm-reset" / "findings.txt").read_text()


def test_memory_that_grows_fails_the_soak(soak, capsys):
    soak.driver.target.kibibytes = iter([100 << 10, 120 << 10]).__next__
    assert not passes(soak)
    assert not soak.tally.findings
    assert "100 to 120 MiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("early", "late", "flat"),
    [(1000, 900, True), (1000, 1100, True), (1000, 1101, False)],
)
def test_memory_may_grow_by_a_tenth(early, late, flat):
    assert tally.is_flat(early, late) is flat


@pytest.mark.parametrize(("early", "late"), [(0, 0), (1000, 0), (None, 1000), (1000, None)])
def test_memory_that_was_not_measured_is_not_flat(early, late):
    assert not tally.is_flat(early, late)


@pytest.mark.parametrize("commands", [[], ["raylet"], ["sleep 1", "sleep 2"]])
def test_a_pattern_that_matches_no_process_or_several_is_an_error(commands):
    with pytest.raises(RuntimeError, match="Expected one process"):
        processes.the_one("sleep", [(1, command, 100) for command in commands])
