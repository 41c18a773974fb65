from pathlib import Path

import pytest

from kubecollective_worker.backends.error_text import is_peer_error
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.heartbeat import Fault, Join, RankExit, RankStack
from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL, MAX_MESSAGE, STOP_FAILED
from kubecollective_worker.contracts.ranks import compact
from kubecollective_worker.coordinator import diagnosis, hangs
from kubecollective_worker.coordinator.diagnosis import Evidence, PodEvidence, PodHealth, StepError
from kubecollective_worker.rank.exit_fault import explain
from tests.unit.builders import placed

PEER_ERROR = (
    "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711"
)
MISMATCH = "op.preamble.length <= op.nbytes. 32 vs 16\nFatal Python error: Aborted"


def ended(rank, code=None, log="", time=1.0, **how):
    return explain(RankExit(rank, 100 + rank, time, code, log_tail=log, **how))


def lost_peer(rank, time=0.0):
    return ended(rank, 1, PEER_ERROR, time)


def evidence(*exits, second_pod=PodHealth.HEALTHY, **more):
    """Of four ranks in two pods."""
    pods = [
        PodEvidence(pod, health, tuple(e for e in exits if e.rank // 2 == pod.first_rank // 2))
        for pod, health in zip(placed(), (PodHealth.HEALTHY, second_pod), strict=True)
    ]
    return Evidence("trainer", pods, **more)


CERTAIN = {
    "a kill, not the exit that came before it": (
        evidence(ended(0, 1), ended(3, 137, time=2)),
        3,
        "RankDied",
        "SIGKILL",
    ),
    "a killed actor": (evidence(ended(1)), 1, "RankDied", "killed"),
    "a signal, whatever the log says": (
        evidence(ended(1, 137, PEER_ERROR)),
        1,
        "RankDied",
        "SIGKILL",
    ),
    "a killed actor that outlived an earlier peer": (
        evidence(ended(1, log=PEER_ERROR)),
        1,
        "RankDied",
        "",
    ),
    "a crash": (
        evidence(ended(2, log="Fatal Python error: Segmentation fault\n")),
        2,
        "RankCrashed",
        "Segmentation fault",
    ),
    "no memory": (evidence(lost_peer(0), ended(1, out_of_memory=True)), 1, "OOMKilled", "memory"),
    "a stopped process": (evidence(ended(3, frozen=True)), 3, "RankStopped", "stopped"),
    "unequal tensors": (
        evidence(ended(2, log=PEER_ERROR + MISMATCH)),
        2,
        "SizeMismatch",
        "32 vs 16",
    ),
    "an eviction, not the exits that it causes": (
        evidence(ended(3, 143), second_pod=PodHealth.DRAINING),
        2,
        "PodDeleted",
        "told to stop",
    ),
    "a lost pod": (evidence(lost_peer(0), second_pod=PodHealth.LOST), 2, "PodLost", "ended"),
    "a dead agent": (evidence(second_pod=PodHealth.AGENT_LOST), 2, "AgentLost", "agent"),
    "a killed subreaper": (evidence(ended(3, subreaper_killed=True)), 3, "AgentLost", "killed"),
    "an unreachable pod": (
        evidence(lost_peer(0), second_pod=PodHealth.UNREACHABLE),
        2,
        "PodUnreachable",
        "",
    ),
    "a real exit, before a pod that is only unreachable": (
        evidence(ended(0, 3), second_pod=PodHealth.UNREACHABLE),
        0,
        "NonZeroExit",
        "with 3",
    ),
}


@pytest.mark.parametrize(("found", "rank", "reason", "words"), CERTAIN.values(), ids=CERTAIN)
def test_the_first_cause_is_named_at_once_with_its_pod_and_node(found, rank, reason, words):
    cause = diagnosis.certain_cause(found)
    failure, index = cause.failure, rank // 2
    named = None if reason.startswith(("Pod", "Agent")) else rank
    assert (failure.role, failure.rank, failure.reason) == ("trainer", named, reason)
    assert (failure.pod, failure.node) == (f"pod-{index}", f"node-{index}")
    assert words in failure.message
    assert reason in diagnosis.COUNTS_AS_RESTART
    assert cause.counts_as_restart == (reason != "PodDeleted")
    assert cause.process_lost == (reason != "PodUnreachable")
    assert diagnosis.likeliest_cause(found) == cause


def noted(rank, code, time, began, fault=Fault.OWN):
    return RankExit(rank, 100 + rank, time, code, fault=fault, began=began)


IN_ORDER = {
    "an exit, not the peer errors that it caused": ((lost_peer(0), ended(3, 7)), 3),
    "the first to end": ((ended(0, 1, time=2), noted(2, 1, time=3, began=1)), 0),
    "the first to begin failing": ((noted(0, 1, 2, began=1.5), noted(2, 1, 3, began=1)), 2),
    "not one that was in a collective": (
        (noted(0, 1, 1, 1, Fault.UNCLEAR), ended(2, 1, time=2)),
        2,
    ),
    "but that before one that lost a peer": ((lost_peer(0), noted(2, 1, 1, 1, Fault.UNCLEAR)), 2),
    "not one that lost a peer and exited with 0": (
        (noted(0, 0, 1, 1, Fault.PEER), noted(2, 1, 2, 2, Fault.UNCLEAR)),
        2,
    ),
}


@pytest.mark.parametrize(("exits", "rank"), IN_ORDER.values(), ids=IN_ORDER)
def test_among_exits_the_evidence_decides_and_then_their_order(exits, rank):
    assert diagnosis.certain_cause(evidence(*exits)) is None
    assert diagnosis.likeliest_cause(evidence(*exits)).failure.rank == rank


UNCERTAIN = {
    "only peer errors": (evidence(lost_peer(1, time=2), lost_peer(2)), 2, "NonZeroExit"),
    "an abort after a peer error": (evidence(ended(1, 134, PEER_ERROR)), 1, "RankDied"),
    "a rank that left too soon": (evidence(lost_peer(0), ended(3, 0)), 3, "ExitedEarly"),
    "a step that lost a peer": (
        evidence(error=StepError(1, "RendezvousFailed", PEER_ERROR)),
        1,
        "RendezvousFailed",
    ),
}


@pytest.mark.parametrize(("found", "rank", "reason"), UNCERTAIN.values(), ids=UNCERTAIN)
def test_peer_errors_are_blamed_only_when_no_cause_has_shown_itself(found, rank, reason):
    assert diagnosis.certain_cause(found) is None
    assert diagnosis.only_peer_errors(found)
    failure = diagnosis.likeliest_cause(found).failure
    assert (failure.rank, failure.reason) == (rank, reason)


def test_nobody_is_blamed_when_nothing_went_wrong():
    assert diagnosis.likeliest_cause(evidence(ended(0, 0))) is None


@pytest.mark.parametrize(("reason", "counts"), [("NoCUDA", False), ("ActorFailed", True)])
def test_an_error_of_the_users_code_counts_as_a_restart_and_one_of_the_infrastructure_does_not(
    reason, counts
):
    assert (
        diagnosis.likeliest_cause(evidence(error=StepError(3, reason, "no"))).counts_as_restart
        is counts
    )


def test_a_pod_that_is_silent_before_the_users_code_has_started_spends_no_restart():
    found = evidence(second_pod=PodHealth.UNREACHABLE, launched=False)
    assert not diagnosis.certain_cause(found).counts_as_restart


@pytest.mark.parametrize(
    ("error", "reason", "counts"),
    [(FormationError(STOP_FAILED, "stuck"), STOP_FAILED, False), (OSError(), "AgentLost", True)],
)
def test_an_error_of_an_agent_names_its_pod_and_node_but_no_rank(error, reason, counts):
    found = diagnosis.likeliest_cause(evidence(error=diagnosis.agent_error(2, error, "")))
    assert (found.failure.reason, found.counts_as_restart) == (reason, counts)
    assert (found.failure.rank, found.failure.pod, found.failure.node) == (None, "pod-1", "node-1")
    assert found.failure.message.startswith("Pod pod-1 on node node-1: ")


@pytest.mark.parametrize("rank", [0, None])
def test_a_failure_holds_no_terminal_codes(rank):
    text = "\x1b[36mray::Rank.enter()\x1b[39m \x1b]8;;file:a\x07failed\x1b[2K\x00"
    error = StepError(rank, "ActorFailed", text, text)
    failure = diagnosis.likeliest_cause(evidence(error=error)).failure
    assert failure.message.endswith(": ray::Rank.enter() failed")
    assert "\x1b" not in failure.log_tail


def test_the_troubleshooting_page_explains_every_reason():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    assert [reason for reason in diagnosis.COUNTS_AS_RESTART if f"`{reason}`" not in page] == []


def test_a_long_error_keeps_its_start_and_a_long_log_its_end():
    error = StepError(0, "ActorFailed", "start" + "x" * 10**5, "x" * 10**5 + "end")
    failure = diagnosis.likeliest_cause(evidence(error=error)).failure
    assert (len(failure.message), len(failure.log_tail)) == (MAX_MESSAGE, MAX_LOG_TAIL)
    assert "start" in failure.message
    assert failure.log_tail.endswith("end")


def hang(*waiting_in):
    """The failure, given the process groups in which each rank waits."""
    ranks = [RankStack(n, line=f"a.py:{n}", waiting_in=w) for n, w in enumerate(waiting_in)]
    pods = [PodEvidence(pod) for pod in placed(len(ranks) // 2)]
    return diagnosis.likeliest_cause(Evidence("trainer", pods, hung=ranks, hang_seconds=60)).failure


ALL, LEFT, RIGHT = {"all": (0, 1, 2, 3)}, {"left": (0, 1)}, {"right": (2, 3)}
HANGS = {
    "one rank skipped the collective": ((ALL, ALL, {}, ALL), [2]),
    "two did": (({}, ALL, ALL, {}), [0, 3]),
    "a late rank that itself waits is not the cause": ((ALL, ALL, RIGHT, {}), [3]),
    "a rank that nobody waits for is innocent": (({}, {}, RIGHT, {}), [3]),
    "ranks wait for each other in two groups": ((LEFT, ALL, ALL, ALL), [0, 1]),
    "every rank entered": ((ALL, ALL, ALL, ALL), []),
}


@pytest.mark.parametrize(("waiting_in", "absent"), HANGS.values(), ids=HANGS)
def test_a_hang_names_the_ranks_that_did_not_enter_and_where_they_are(waiting_in, absent):
    failure = hang(*waiting_in)
    assert (failure.reason, failure.rank) == ("Hang", absent[0] if absent else None)
    assert [n for n in range(4) if f"rank {n} at a.py:{n}" in failure.message] == absent


def joining(number, members=range(4)):
    return {"join": Join("new_group", number, members, 60), "groups_begun": number}


JOINS = {
    "one has not come": ([joining(2), joining(2), {"groups_begun": 1}, joining(2)], [2]),
    "NCCL has let some go on": ([joining(1), {"groups_begun": 1}, {}, {"groups_begun": 1}], [2]),
    "one is no member": ([joining(2, (0, 1)), {"groups_begun": 1}, {}, {}], [1]),
    "members count differently": ([joining(5, (0, 1)), joining(3, (0, 1)), {}, {}], []),
    "the wait has only begun": ([{"join": Join("new_group", 2, range(4), 1)}, {}, {}, {}], []),
}


@pytest.mark.parametrize(("ranks", "absent"), JOINS.values(), ids=JOINS)
def test_only_a_member_that_has_not_reached_a_new_group_is_missing_from_it(ranks, absent):
    stacks = [RankStack(rank, **fields) for rank, fields in enumerate(ranks)]
    _, missing = hangs.missing_from_join(stacks, 60) or (None, [])
    assert [stack.rank for stack in missing] == absent


@pytest.mark.parametrize("ranks", [(), (3,), (0, 2, 4), (4, 2, 0), (0, 1, 3), (0, 3, 1), (1, 1)])
def test_members_are_sent_as_a_range_only_if_that_is_the_same(ranks):
    assert tuple(compact(ranks)) == ranks
    assert isinstance(compact(ranks), range) is (ranks in [(0, 2, 4), (4, 2, 0)])


def test_a_hang_among_4096_ranks_names_a_few_and_counts_the_rest():
    world = {"all": tuple(range(4096))}
    failure = hang(*({} if rank >= 4000 else world for rank in range(4096)))
    assert (failure.rank, failure.pod) == (4000, "pod-2000")
    assert failure.message.endswith("rank 4007 at a.py:4007; and 88 more")


@pytest.mark.parametrize(
    ("text", "peer_error"),
    [
        (PEER_ERROR, True),
        ("[gloo/transport/tcp/pair.cc:537] Read error [10.0.0.2]:1: Connection reset", True),
        ("DistNetworkError: Failed to recv, got 0 bytes.", True),
        ("ncclRemoteError: A call failed possibly due to a network error", True),
        ("torch.OutOfMemoryError: CUDA out of memory", False),
        ("ConnectionRefusedError: [Errno 111] Connection refused", False),
        (MISMATCH, False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("RuntimeError: cannot write the checkpoint: Broken pipe", False),
        ("torch.distributed.DistNetworkError: Broken pipe", True),
        ("NCCL WARN socketProgress: Connection closed by remote peer a<1>", True),
    ],
)
def test_only_an_error_that_says_a_peer_went_away_is_a_peer_error(text, peer_error):
    assert is_peer_error(text) is peer_error


def test_a_job_that_its_agents_stopped_is_nobodys_fault():
    assert (
        diagnosis.likeliest_cause(evidence(ended(0, 143, stopped_by_agent=True), lost_peer(2)))
        is None
    )


def test_a_rank_that_others_wait_for_after_it_has_exited_with_0_left_early():
    ranks = [RankStack(n, waiting_in={} if n == 2 else ALL) for n in range(4)]
    failure = diagnosis.likeliest_cause(evidence(ended(2, 0), hung=ranks)).failure
    assert (failure.reason, failure.rank, failure.exit_code) == ("ExitedEarly", 2, 0)


def test_torchs_own_timeout_blames_the_rank_that_the_others_waited_for():
    log = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
    waiters = [ended(rank, 134, log) for rank in (0, 1, 3)]
    places = [RankStack(rank, line=f"train.py:{rank}") for rank in range(4)]
    assert diagnosis.certain_cause(evidence(*waiters)) is None
    failure = diagnosis.likeliest_cause(evidence(*waiters, hung=places)).failure
    assert (failure.reason, failure.rank) == ("Hang", 2)
    assert failure.message.endswith("timed out. These did not enter it: rank 2 at train.py:2")
