"""What a user sees of an unchanged job, from its first step to its end, on any backend."""

import gzip
import json
from pathlib import Path

import pytest

from hack.waiting import wait_for
from kubecollective.client.output import StderrLine
from tests.local_groups import plugin

SCRIPT = Path(__file__).parent / "local/training_job.py"


def spec(folder, **role):
    role |= {"replicas": 2, "command": ["python", str(SCRIPT), str(folder)]}
    return {"workers": [role], "releaseAfterFinishedSeconds": 600}


def place_of(comment):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(f"{SCRIPT.name}:{number}" for number, line in lines if line.endswith(comment))


def progress(group, holds, what):
    def found():
        now = group.status().progress
        return now and holds(now) and now

    return wait_for(found, what, timeout=180)


def names_the_straggler_until_it_ends(group, folder):
    first = progress(group, lambda each: each.step, "the first steps")
    assert first.step_seconds >= 0.04
    assert first.memory > 50 << 20
    (folder / "slow-1").touch()
    slow = progress(group, lambda each: each.straggler, "the straggler").straggler
    pod = group.status().workers[0].pods[1]
    assert (slow.rank, slow.pod, slow.at) == (1, pod.name, place_of("the slow line"))
    waiter, straggler = group.progress()
    assert (waiter.straggler, straggler.straggler, straggler.waiting_seconds) == (False, True, 0)
    assert waiter.waiting_seconds > 0.1

    def waits_for_less_than_a_step():
        """The two are medians of different steps, which a burst of load can set apart."""
        waiter = group.progress()[0]
        return waiter.waiting_seconds < waiter.step_seconds

    wait_for(waits_for_less_than_a_step, "a wait that is shorter than the step", timeout=60)
    assert waiter.step > first.step
    assert slow.describe().partition(" makes")[0] in plugin(group, "top")
    assert "Straggler: Rank 1" in plugin(group, "status")
    (folder / "slow-1").unlink()
    progress(group, lambda each: not each.straggler, "the straggler's end")


def profiles_both_ranks(group, folder):
    group.profile(seconds=0.3).save(folder / "trace.json.gz")
    events = json.loads(gzip.decompress((folder / "trace.json.gz").read_bytes()))["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    steps = [each for each in events if each["name"] == "Optimizer.step#AdamW.step"]
    assert {names[each["pid"]] for each in steps} >= {"rank 0 CPU", "rank 1 CPU"}
    # The ranks' traces are on one clock.
    times = [[e["ts"] for e in steps if names[e["pid"]] == f"rank {n} CPU"] for n in (0, 1)]
    assert abs(min(times[0]) - min(times[1])) < 30e6
    with pytest.raises(ValueError, match="there is no rank 2"):
        group.profile(ranks=[2])
    return events


def fails_for_a_stall_and_accounts_for_it(group, folder, lines):
    """The group's `stallTimeoutSeconds` must be set."""
    (folder / "stall").touch()
    stall = progress(group, lambda each: each.stall, "the stall").stall
    assert f"ranks 0-1 at {SCRIPT.parent}/{place_of('the stalled line')}" in stall.message
    assert "time.sleep(600)" in stall.stacks
    (folder / "stall").unlink()
    last_step = int((folder / "stalled-0").read_text().split()[0])

    def cost():
        failures = group.status().failures
        return failures and failures[0].lost_seconds and failures[0]

    failure = wait_for(cost, "the failure's cost", timeout=240)
    assert (failure.reason, failure.rank) == ("NoProgress", None)
    (folder / "finish").touch()
    status = group.wait("Succeeded", timeout=120)
    first, second = status.history.attempts
    assert (first.from_step, first.to_step, first.outcome) == (0, last_step, "NoProgress")
    assert (second.from_step, status.restarts) == (last_step - 15, 1)
    final = wait_for(lambda: [line for line in lines if "finished" in line], "the last line")
    ended = int(final[0].split()[-1])
    wait_for(lambda: group.status().history.attempts[1].to_step == ended, "the last step")
    assert group.status().progress.step == ended
    (role,) = json.loads(plugin(group, "history", "-o", "json"))["roles"]
    assert role["seconds"]["redone"] > 15 * 0.04
    assert (
        failure.lost_seconds > role["seconds"]["redone"] + role["attempts"][0]["seconds"]["other"]
    )
    assert f"{last_step - 15} to {ended}" in plugin(group, "history")
    assert {line for line in lines if isinstance(line, StderrLine)} >= {"a warning\n"}
    assert not any(isinstance(line, StderrLine) for line in lines if "resumes" in line)
