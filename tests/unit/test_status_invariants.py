"""A check that cannot fail proves nothing, so each rule is shown a status that breaks it."""

import pytest

from kubecollective_operator.model.observation import Cause
from kubecollective_operator.plan.conditions import put, stamp, update, without
from tests.status_invariants import check
from tests.unit.builders import START
from tests.unit.world import World

WHY = Cause("Why", "Because.")


def turn(status, kind, true, when=START):
    return stamp(put(status, kind, true, WHY, when), status.observed_generation)


def with_first_ranks(status, *firsts):
    (role,) = status.workers
    pods = [update(pod, first_rank=first) for pod, first in zip(role.pods, firsts, strict=True)]
    return update(status, workers=[update(role, pods=pods)])


BREACHES = {
    "present only while true": lambda s: turn(s, "Stalled", False),
    "both present": lambda s: turn(turn(s, "Stalled", True), "Reconciling", True),
    "Ready is true beside": lambda s: turn(s, "Reconciling", True),
    "neither Reconciling nor Stalled": lambda s: turn(s, "Ready", False),
    "true before an earlier one": lambda s: turn(s, "Provisioned", False),
    "without Initialized": lambda s: turn(s, "Initialized", False),
    "not every rank is ready": lambda s: update(s, ready_ranks=3),
    "TornDown is true while": lambda s: turn(s, "TornDown", True),
    "phase Failed needs Stalled": lambda s: update(s, phase="Failed"),
    "another generation": lambda s: update(s, observed_generation=2),
    "overlap": lambda s: with_first_ranks(s, 0, 0),
    "not contiguous": lambda s: with_first_ranks(s, 0, 3),
    "the epoch went back": lambda s: update(s, epoch=0),
    "beyond those that were granted": lambda s: update(s, epoch=10**6),
    "moved, and its status did not": lambda s: turn(without(s, "Ready"), "Ready", True, START + 9),
}


@pytest.mark.parametrize(("words", "spoil"), BREACHES.items(), ids=BREACHES)
def test_a_status_that_breaks_the_contract_is_refused(words, spoil):
    good = World.ready().status
    with pytest.raises(AssertionError, match=words):
        check(spoil(good), good)
