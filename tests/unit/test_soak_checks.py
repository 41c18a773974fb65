"""Each of the soak's checks passes a right recovery, and catches a fault that is planted in it."""

import os
import signal
import subprocess
from dataclasses import replace

import pytest

import kubecollective as kc
from bench.soak import checks, workload
from bench.soak.checks import BLAME, ERROR, HARM, NO_CAUSE, OVERLAP, UNNOTICED, Observed
from bench.soak.faults import BY_NAME, JOB, WARM, Fault
from bench.soak.shared_folder import SharedFolder
from bench.soak.workload import INJECTED, STARTED, Rank, Record
from kubecollective.api import Failure, GroupStatus, PodStatus, RoleStatus

PODS = [PodStatus(name=f"pod{n}", node=f"node{n}", first_rank=2 * n) for n in (0, 1)]
READY = GroupStatus(phase="Ready", epoch=1, backend="gloo", workers=[RoleStatus(pods=PODS)])
REFORMED = kc.GroupReformed("the ranks lost their state")
AT_ITS_LINE = "rank 3 at soak_workload.py:140"


def failure(reason, rank=None, pod=None, message="it failed", second=0):
    """A status whose last failure names this rank in its own pod, or only this pod."""
    pod = pod or (None if rank is None else PODS[rank // 2])
    found = Failure(
        reason=reason,
        rank=rank,
        pod=pod and pod.name,
        node=pod and pod.node,
        message=message,
        time=f"2026-01-01T00:00:{second:02}Z",
    )
    return READY.model_copy(update={"last_failure": found, "epoch": 2})


def seen(name, *statuses, group=JOB, **changes):
    """What is seen when rank 3 or its pod is dealt this fault, and rank 0 any second action."""
    fault = Fault(BY_NAME[name], group, ranks=(3, 0))
    acting = [*fault.acting_ranks, *[fault.second_rank] * bool(fault.kind.second_action)]
    records = [Record(INJECTED, 1, rank, 0.0) for rank in acting]
    return replace(Observed(fault, READY, statuses, records=records), **changes)


def with_new_epochs(observed, epochs, *reasons):
    starts = [Record(STARTED, epoch, 0, 0.0) for epoch in epochs]
    normal = ("StartingRanks", "Ready", "Reset")
    events = [{"reason": r, "type": "Normal" if r in normal else "Warning"} for r in reasons]
    return replace(observed, records=[*observed.records, *starts], events=events)


def raised_by(rank):
    return kc.RankError("it raised", rank)


RIGHT = {
    "a killed rank": seen("kill", failure("RankDied", 3)),
    "either of two": seen("kill two", failure("RankDied", 0)),
    "a hang": seen("skip", failure("Hang", 3, message=AT_ITS_LINE)),
    "two in turn": seen(
        "kill in recovery", failure("RankDied", 3), failure("RankDied", 0, second=1)
    ),
    "an agent": seen("kill agent", failure("AgentLost", pod=PODS[1]), struck=PODS[1]),
    "a subreaper": seen("kill subreaper", failure("AgentLost", pod=PODS[1])),
    "a coordinator": seen("kill coordinator", failure("CoordinatorRestarted")),
    "the operator": seen("kill operator", READY),
    "a warm kill": seen("kill", failure("RankDied", 3), group=WARM, error=REFORMED),
    "an exception": seen("raise", group=WARM, error=raised_by(3)),
    "a stale send": with_new_epochs(seen("stale send", group=WARM), [2], "CallFailed", "Ready"),
    "a reset": with_new_epochs(seen("reset", group=WARM), [2], "Reset"),
}

#: What is seen, the kind of finding that it must give, and some of its words.
PLANTED = {
    "another rank": (seen("kill", failure("RankDied", 2)), BLAME, "rank 2, and not rank 3"),
    "no rank": (seen("kill", failure("RankDied")), BLAME, "rank None, and not rank 3"),
    "no failure": (seen("kill", READY), BLAME, "records no failure"),
    "only the failure from before": (
        seen("kill", failure("RankDied", 3), before=failure("RankDied", 3)),
        BLAME,
        "records no failure",
    ),
    "another rank at first": (
        seen("kill", failure("RankDied", 1), failure("RankDied", 3)),
        BLAME,
        "blames rank 1",
    ),
    "another reason": (seen("kill", failure("Hang", 3)), BLAME, "the reason is Hang"),
    "the rank in another pod": (
        seen("kill", failure("RankDied", 3, PODS[0])),
        BLAME,
        "not in pod pod0",
    ),
    "colours": (
        seen("kill", failure("RankDied", 3, message="\x1b[31mred")),
        BLAME,
        "colour codes",
    ),
    "a hang with no line": (seen("hang in new_group", failure("Hang", 3)), BLAME, "the line"),
    "the second kill is missed": (
        seen("kill in recovery", failure("RankDied", 3)),
        BLAME,
        "rank 0 failed last",
    ),
    "a rank for an agent": (
        seen("kill agent", failure("AgentLost", 2), struck=PODS[1]),
        BLAME,
        "rank 2, and not no rank",
    ),
    "a rank for its subreaper": (seen("kill subreaper", failure("RankDied", 3)), BLAME, "no rank"),
    "a rank in the words": (
        seen("delete head", failure("HeadLost", message="Rank 0 in pod pod0: it ended")),
        BLAME,
        "the message names one",
    ),
    "a container for an agent": (
        seen("kill agent", failure("PodLost", pod=PODS[1]), struck=PODS[1]),
        BLAME,
        "not AgentLost",
    ),
    "the killed rank for an agent in its recovery": (
        seen("kill agent in recovery", failure("AgentLost", 3), struck=PODS[1]),
        BLAME,
        "no rank failed last",
    ),
    "a pod on another node": (
        seen("lose node", failure("NodeLost", pod=PODS[0]), struck=PODS[1]),
        BLAME,
        "pod0, which was not struck",
    ),
    "no pod for a node": (
        seen("lose node", failure("NodeLost"), struck=PODS[1]),
        BLAME,
        "does not name pod pod1",
    ),
    "a worker for the coordinator": (
        seen("kill coordinator", failure("CoordinatorRestarted", pod=PODS[0])),
        BLAME,
        "pod0, which was not struck",
    ),
    "another rank's exception": (
        seen("raise", group=WARM, error=raised_by(0)),
        BLAME,
        "the call blames rank 0",
    ),
    "no exception": (seen("raise", group=WARM, error=REFORMED), BLAME, "the rank's exception"),
    "a failure for an exception": (
        seen("storage error", failure("Hang", 3), group=WARM, error=raised_by(3)),
        BLAME,
        "no process failed",
    ),
    "an epoch with no cause": (
        with_new_epochs(seen("stale send", group=WARM), [2], "StartingRanks", "Ready"),
        NO_CAUSE,
        "0 causes",
    ),
    "two epochs with one cause": (
        with_new_epochs(seen("kill", failure("RankDied", 3)), [2, 3], "RankDied"),
        NO_CAUSE,
        "epochs [2, 3]",
    ),
    "a call that returns": (seen("kill", group=WARM), UNNOTICED, "in spite of"),
    "no injection": (seen("kill", failure("RankDied", 3), records=[]), ERROR, "no rank injected"),
    "a call fails with the operator": (
        seen("kill operator", group=WARM, error=REFORMED),
        HARM,
        "failed a call",
    ),
    "ranks restart with the operator": (
        with_new_epochs(seen("kill operator"), [2]),
        HARM,
        "started the ranks again",
    ),
    "a failure with the operator": (
        seen("kill operator", failure("HeadLost")),
        HARM,
        "recorded as a failure",
    ),
    "not Ready with the operator": (
        seen("kill operator", READY.model_copy(update={"phase": "Recovering"}), READY),
        HARM,
        "status.phase",
    ),
}


@pytest.mark.parametrize("observed", RIGHT.values(), ids=RIGHT)
def test_a_right_recovery_gives_no_finding(observed):
    assert checks.of_recovery(observed) == []


@pytest.mark.parametrize(("observed", "kind", "words"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_found(observed, kind, words):
    findings = checks.of_recovery(observed)
    assert {finding.kind for finding in findings} == {kind}
    assert any(words in finding.message for finding in findings), findings


@pytest.mark.parametrize("signal_name", ["SIGCONT", "SIGSTOP", "SIGKILL"])
def test_an_attempt_overlaps_for_as_long_as_a_child_of_the_last_one_exists(
    signal_name, tmp_path, monkeypatch
):
    shared = SharedFolder(tmp_path / "job")
    monkeypatch.setenv(workload.FOLDER_VARIABLE, str(shared.path))
    lock = workload.begin_attempt(Rank(1, epoch=1))
    os.close(workload.begin_attempt(Rank(0, epoch=1)))
    with subprocess.Popen(["sleep", "infinity"], pass_fds=[lock]) as child:
        os.close(lock)
        child.send_signal(signal.Signals[signal_name])
        if signal_name == "SIGKILL":
            child.wait()
        os.close(workload.begin_attempt(Rank(0, epoch=2)))
        child.kill()
    found = [finding.kind for finding in checks.of_ranks(shared.records())]
    assert found == ([] if signal_name == "SIGKILL" else [OVERLAP])
