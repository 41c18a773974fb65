"""Which faults the soak's options deal."""

from collections import Counter

import pytest

from bench.soak.__main__ import parse
from bench.soak.faults import JOB, KINDS, WARM

WEIGHTS = {
    (group, kind): weight
    for kind in KINDS
    for group, weight in ((WARM, kind.warm), (JOB, kind.job))
    if weight
}


def dealt(options):
    return parse(options.split())[1]


def test_the_same_seed_deals_the_same_faults_and_another_seed_others():
    assert dealt("--seed 7") == dealt("--seed 7") != dealt("--seed 8")


def test_a_thousand_faults_hold_each_kind_as_often_as_its_weight_says():
    assert Counter((fault.group, fault.kind) for fault in dealt("--faults 1000")) == WEIGHTS


def test_each_kind_is_dealt_once_before_any_is_dealt_twice():
    faults = dealt(f"--faults {len(WEIGHTS)}")
    assert {(fault.group, fault.kind) for fault in faults} == set(WEIGHTS)


def test_the_agents_and_the_coordinator_live_through_most_of_a_groups_faults():
    warm = [fault for fault in dealt("--faults 1000") if fault.group == WARM]
    assert all(fault.kind.spares_agents_and_coordinator for fault in warm[: len(warm) * 3 // 4])


def test_a_replay_deals_the_faults_that_had_those_numbers():
    everything = dealt("--seed 3")
    assert dealt("--seed 3 --only 200") == everything[199:]
    assert dealt("--seed 3 --only 17-19") == everything[16:19]
    assert everything[16].number == 17


def test_kinds_and_groups_can_be_chosen():
    faults = dealt("--kinds stale-all-reduce,kill-agent --groups warm")
    assert {(f.group, f.kind.name) for f in faults} == {
        (WARM, "stale all-reduce"),
        (WARM, "kill agent"),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--faults 0", "at least 1"),
        ("--only 0", "within 1-200"),
        ("--only 201", "within 1-200"),
        ("--only 9-3", "within 1-200"),
        ("--only first", "'first' is not N or N-M"),
        ("--kinds flood", "'flood' is none of: raise"),
        ("--kinds lose-node --on host", "needs --on cluster"),
        ("--kinds stale-send --groups job", "None of these kinds can be dealt to job"),
    ],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit):
        dealt(options)
    assert message in capsys.readouterr().err
