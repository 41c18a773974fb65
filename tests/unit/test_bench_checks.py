"""A benchmark stops, and reports no figure, when what it measures did not happen."""

from collections import Counter
from types import SimpleNamespace

import pytest

from bench import report, scale, startup, training, warm
from bench.coordinator import targets
from bench.output import gaps_after_kills

RECOVERED_TWICE = "reduced at 1\nkilled at 2\nreduced at 5\nkilled at 6\nreduced at 7"


def test_each_kill_is_timed_to_the_next_all_reduce():
    assert gaps_after_kills(RECOVERED_TWICE, kills=2) == [3, 1]


@pytest.mark.parametrize("output", [RECOVERED_TWICE, f"{RECOVERED_TWICE}\nkilled at 8"])
def test_a_missing_kill_or_recovery_is_an_error(output):
    with pytest.raises(RuntimeError, match="Expected 3 kills and 4 all-reduces"):
        gaps_after_kills(output, kills=3)


def test_a_rank_that_survives_its_kill_is_an_error():
    survivor = SimpleNamespace(run=lambda _: None)
    client = SimpleNamespace(run=lambda _: [2, 2], rank=lambda _: survivor)
    with pytest.raises(RuntimeError, match="survived the kill"):
        warm.kill_rank(client, standby_seconds=0)


def test_metrics_that_show_no_write_of_a_group_do_not_count_as_no_writes():
    def cluster(resource):
        line = f'apiserver_request_total{{code="200",resource="{resource}",verb="PATCH"}} 7'
        return SimpleNamespace(kubectl=lambda *_: line)

    assert startup.writes(cluster("collectivegroups")) == 7
    with pytest.raises(RuntimeError, match="no write of a group"):
        startup.writes(cluster("leases"))


def test_an_empty_audit_log_does_not_count_as_no_writes():
    with pytest.raises(RuntimeError, match="no write of a status"):
        scale._writes(SimpleNamespace(plane=SimpleNamespace(writes=Counter)))


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([1.0, 2.01] * 10, "met"), ([1.02, 2.04] * 10, "MISSED"), ([0.9, 2.2] * 10, "MISSED")],
    ids=["as fast", "2% slower", "too noisy to tell"],
)
def test_steps_meet_their_target_only_if_the_whole_interval_does(capsys, ours, verdict):
    report.compare_in_pairs("A step", ours, "torchrun", [1.0, 2.0] * 10, 1.01)
    assert capsys.readouterr().out.split()[0] == verdict


def test_by_the_scripts_clock_steps_that_were_redone_are_lost():
    starts = [(1, 0), (2, 1), (3, 2), (2, 10), (3, 11), (4, 12)]
    steps = [training.Step(number, began, began + 1) for number, began in starts]
    assert (training.kept_seconds(steps), training.lost_seconds(steps)) == (4, [9])


@pytest.mark.parametrize(("cores", "verdict"), [(0.64, "met"), (0.66, "MISSED")])
def test_the_cost_of_following_the_training_is_what_it_adds_to_an_idle_group(
    capsys, cores, verdict
):
    targets.judge_training(SimpleNamespace(cpu_seconds=0.6), SimpleNamespace(cpu_seconds=cores))
    assert capsys.readouterr().out.split()[0] == verdict
