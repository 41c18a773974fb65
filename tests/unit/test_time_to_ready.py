"""What the metrics record when a group becomes Ready or recovers."""

import pytest

from kubecollective.api import Condition, Failure, GroupStatus
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan.time_to_ready import BecameReady, Recovered, ready_transition

NOW = 1000.0


def status(phase, since=0, failed=None):
    ready = Condition(
        type="Ready", status=str(phase == "Ready"), last_transition_time=timestamp(since)
    )
    failure = failed and Failure(reason="RankDied", time=timestamp(failed, "milliseconds"))
    return GroupStatus(phase=phase, conditions=[ready], last_failure=failure)


CASES = {
    "a first formation": (status("Initializing", 980), status("Ready"), BecameReady(20)),
    "a step on the way": (status("Pending", 980), status("Provisioning", 980), None),
    "no change": (status("Ready", failed=5), status("Ready", failed=5), None),
    "a recovery": (
        status("Recovering", 998, 998.5),
        status("Ready", failed=998.5),
        Recovered("RankDied", 1.5),
    ),
    "a recovery between two reconciles": (
        status("Ready", failed=5),
        status("Ready", failed=999.75),
        Recovered("RankDied", 0.25),
    ),
    "a recovery that took several attempts": (
        status("Recovering", 900, 990),
        status("Ready", failed=990),
        Recovered("RankDied", 100),
    ),
    "a reset long after a failure": (
        status("Recovering", 998, 5),
        status("Ready", failed=5),
        Recovered("NoFailure", 2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_of_status_is_measured_as_a_start_a_recovery_or_neither(case):
    before, after, expected = CASES[case]
    assert ready_transition(before, after, NOW) == expected
