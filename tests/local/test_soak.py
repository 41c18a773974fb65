"""The soak passes a sound group, and catches each kind of finding that is planted in one."""

import json
import subprocess
import sys
import threading

import pytest

import kubecollective as kc
from bench import soak_memory, soak_ranks
from bench.soak import ERROR, HANG, UNNOTICED, WRONG, Soak
from bench.soak_ranks import Fault
from tests.local_groups import processes

#: The first all-reduce that returns after this fault is one of the clean call.
RAISE_AT_ONCE = Fault("raise", ranks=(0, 1), step=0)


@pytest.fixture(scope="module")
def group():
    spec = {
        "workers": [{"ranksPerPod": 2}],
        "recovery": {"maxRestarts": 100, "hangTimeoutSeconds": 30},
    }
    with kc.local(spec, name="soak", timeout=240) as group:
        yield group


def soak_of(group, **changes):
    """A soak whose `memory` is constant, and which has no pod to delete."""
    return Soak(**{"connect": lambda: group, "delete_pod": None, "memory": lambda: 1} | changes)


def shorten_timeout(soak, name, seconds):
    """Shorten it for one step only, so that a busy machine makes no other step hang."""
    step, usual = soak._step, soak.timeout

    def with_its_timeout(step_name, action):
        soak.timeout = seconds if step_name == name else usual
        return step(step_name, action)

    soak._step = with_its_timeout


def plant(ranks, replacement, times=1):
    """Make the ranks' next all-reduces call `replacement(ctx, all_reduce, values)` instead."""

    def patch(ctx):
        import torch.distributed as dist

        real, left = dist.all_reduce, [times]

        def planted(values):
            left[0] -= 1
            if not left[0]:
                dist.all_reduce = real
            replacement(ctx, real, values)

        dist.all_reduce = planted

    ranks.run(patch, timeout=60)


def plant_wrong_sum(rank):
    def off_by_one(ctx, all_reduce, values):
        all_reduce(values)
        values[-1] += 1

    plant(rank, off_by_one)


def test_a_group_that_survives_its_faults_passes(group, capsys):
    soak = soak_of(group)
    faults = [Fault("raise", (0,), 3), Fault("kill", (1,), 7), Fault("raise", (1,), 19)]
    assert soak.run(faults) == 0
    assert "met    3 of 3 faults: 0 wrong results, 0 hangs" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fault",
    [RAISE_AT_ONCE, Fault("raise", (1,), 1), Fault("kill", (1,), 1), Fault("wrong size", (1,), 1)],
    ids=["in the clean call", "then raises", "then is killed", "then gives a wrong size"],
)
def test_a_wrong_sum_on_one_rank_fails_the_soak(group, fault, capsys):
    plant_wrong_sum(group.rank(1))
    soak = soak_of(group)
    assert soak.run([fault]) == 1
    assert soak.findings == {WRONG: 1}
    assert "MISSED 1 of 1 faults: 1 wrong results" in capsys.readouterr().out


def test_a_call_that_returns_another_calls_result_fails_the_soak(group, monkeypatch):
    run = group.run

    def with_stale_result(function, *args, **options):
        results = run(function, *args, **options)
        return [results[0], 0] if function is soak_ranks.all_reduces else results

    monkeypatch.setattr(group, "run", with_stale_result)
    soak = soak_of(group)
    assert soak.run([RAISE_AT_ONCE]) == 1
    assert soak.findings == {WRONG: 1}


def test_a_group_that_takes_no_more_calls_ends_the_soak_with_a_verdict(group, monkeypatch, capsys):
    def unavailable(*_, **__):
        raise kc.GroupUnavailable("it has failed")

    soak = soak_of(group, delete_pod=lambda _: monkeypatch.setattr(group, "run", unavailable))
    assert soak.run([RAISE_AT_ONCE, Fault("delete pod"), RAISE_AT_ONCE]) == 1
    assert "MISSED 1 of 3 faults" in capsys.readouterr().out


def test_a_call_that_returns_in_spite_of_its_fault_fails_the_soak(group):
    def sum_without_peers(ctx, all_reduce, values):
        values.fill_(int(values[0]) // (ctx.rank + 1) * 3)

    plant(group, sum_without_peers, times=soak_ranks.STEPS)
    soak = soak_of(group)
    assert soak.run([Fault("wrong size", (1,), 4)]) == 1
    assert soak.findings == {UNNOTICED: 1}


def test_a_call_that_fails_before_its_fault_is_injected_fails_the_soak(group):
    plant(group, lambda *_: 1 / 0)
    soak = soak_of(group)
    assert soak.run([Fault("kill", (1,), 4)]) == 1
    assert soak.findings == {ERROR: 1}


def test_a_clean_call_that_fails_fails_the_soak(group):
    plant(group, lambda *_: 1 / 0)
    soak = soak_of(group)
    assert soak.run([RAISE_AT_ONCE]) == 1
    assert soak.findings == {ERROR: 1}


def test_records_that_were_lost_fail_the_soak(group):
    def lose_records(ctx, all_reduce, values):
        soak_ranks._file(ctx).unlink()
        all_reduce(values)

    plant(group.rank(0), lose_records)
    soak = soak_of(group)
    assert soak.run([Fault("raise", (1,), 1)]) == 1
    assert soak.findings == {ERROR: 1}


@pytest.mark.parametrize(
    ("action", "step", "fault"),
    [
        ("connect", "waiting for Ready", RAISE_AT_ONCE),
        ("memory", "measuring memory", RAISE_AT_ONCE),
        ("reset", "the fault 'reset'", Fault("reset")),
        ("delete_pod", "the fault 'delete pod'", Fault("delete pod")),
    ],
)
def test_a_step_that_ignores_its_timeout_fails_the_soak_and_the_verdict_is_printed(
    group, action, step, fault, monkeypatch, capsys
):
    soak, released = soak_of(group), threading.Event()
    monkeypatch.setattr("bench.soak._GRACE_SECONDS", 0)
    monkeypatch.setattr(
        group if action == "reset" else soak, action, lambda *_, **__: released.wait()
    )
    shorten_timeout(soak, step, 0.1)
    try:
        assert soak.run([fault]) == 1
    finally:
        released.set()
    assert set(soak.findings) == {HANG}
    assert f", {soak.findings[HANG]} hangs" in capsys.readouterr().out


def test_memory_that_grows_fails_the_soak(group, capsys):
    soak = soak_of(group, memory=iter([100 << 10, 120 << 10]).__next__)
    assert soak.run([RAISE_AT_ONCE]) == 1
    assert not soak.findings
    assert "100 to 120 MiB" in capsys.readouterr().out


@pytest.mark.parametrize("pattern", [soak_memory.COORDINATOR, soak_memory.AGENT])
def test_the_memory_probe_finds_its_process_in_a_real_group(group, pattern):
    listed = subprocess.check_output([sys.executable, "-ISc", soak_memory.LIST_PROCESSES])
    pids = processes(group.folder)
    ours = [process for process in json.loads(listed) if process[0] in pids]
    assert soak_memory.kibibytes_of(pattern, ours) > 10 << 10


def test_a_call_that_hangs_fails_the_soak_and_the_group_is_used_again(group, capsys):
    plant(group, lambda *_: __import__("time").sleep(600))
    soak = soak_of(group)
    shorten_timeout(soak, "the clean call", 2)
    assert soak.run([RAISE_AT_ONCE]) == 1
    assert soak.findings == {HANG: 1}
    assert "MISSED 1 of 1 faults: 0 wrong results, 1 hangs" in capsys.readouterr().out
