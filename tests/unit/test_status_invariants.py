"""Checks the status invariants themselves: each must reject a status that violates it."""

import pytest

from kubecollective_operator.model.observation import Cause
from kubecollective_operator.plan.conditions import put, set_observed_generation, update, without
from tests.status_invariants import check
from tests.unit.builders import START
from tests.unit.world import World

WHY = Cause("Why", "Because.")


def with_condition(status, kind, true, when=START):
    return set_observed_generation(put(status, kind, true, WHY, when), status.observed_generation)


def with_first_ranks(status, *firsts):
    (role,) = status.workers
    pods = [update(pod, first_rank=first) for pod, first in zip(role.pods, firsts, strict=True)]
    return update(status, workers=[update(role, pods=pods)])


VIOLATIONS = {
    "present only while true": lambda s: with_condition(s, "Stalled", False),
    "both present": lambda s: with_condition(
        with_condition(s, "Stalled", True), "Reconciling", True
    ),
    "Ready is true beside": lambda s: with_condition(s, "Reconciling", True),
    "neither Reconciling nor Stalled": lambda s: with_condition(s, "Ready", False),
    "true before an earlier one": lambda s: with_condition(s, "Provisioned", False),
    "without Initialized": lambda s: with_condition(s, "Initialized", False),
    "not every rank is ready": lambda s: update(s, ready_ranks=3),
    "TornDown is true while": lambda s: with_condition(s, "TornDown", True),
    "phase Failed needs Stalled": lambda s: update(s, phase="Failed"),
    "another generation": lambda s: update(s, observed_generation=2),
    "overlap": lambda s: with_first_ranks(s, 0, 0),
    "not contiguous": lambda s: with_first_ranks(s, 0, 3),
    "the epoch went back": lambda s: update(s, epoch=0),
    "beyond those that were granted": lambda s: update(s, epoch=10**6),
    "moved, and its status did not": lambda s: with_condition(
        without(s, "Ready"), "Ready", True, START + 9
    ),
}


@pytest.mark.parametrize(("message", "corrupt"), VIOLATIONS.items(), ids=VIOLATIONS)
def test_a_status_that_breaks_the_contract_is_refused(message, corrupt):
    good = World.ready().status
    with pytest.raises(AssertionError, match=message):
        check(corrupt(good), good)
