"""A benchmark stops, and reports no figure, when what it measures did not happen."""

from collections import Counter
from types import SimpleNamespace

import pytest

from bench import scale, startup, warm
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
