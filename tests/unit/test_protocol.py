"""Each end must understand an older and a newer one, or an upgrade would restart groups."""

import json
from dataclasses import asdict, replace

from kubecollective_operator.observe.coordinators import parse_report
from kubecollective_worker.contracts.protocol import (
    Desired,
    DesiredRole,
    Report,
    RoleReport,
    Step,
    VerificationReport,
    placement_digest,
)
from tests.unit.builders import desired, desired_link, desired_role, failure, placed


def from_a_newer_release(message):
    """The message as JSON, with a field that nobody knows in each of its objects."""
    return json.dumps(
        asdict(message, dict_factory=lambda fields: dict(fields, addedLater={"x": [1]}))
    )


def test_a_coordinator_ignores_what_a_newer_operator_adds():
    role = desired_role(command=("python", "a b"))
    message = desired(role, fail_on_exit_codes=(2,), links=(desired_link("a", "b"),))
    assert Desired.from_json(json.loads(from_a_newer_release(message))) == message


def test_an_operator_ignores_what_a_newer_coordinator_adds():
    role = RoleReport("a", Step.READY, verification=VerificationReport(1, 1, 1), trouble=failure())
    report = Report("abc", last_failure=failure(), roles=(role,))
    assert parse_report(from_a_newer_release(report).encode()) == report


def test_no_field_that_the_first_release_could_leave_out_has_become_required():
    role = {"name": "a", "backend": "gloo", "replicas": 1, "ranks_per_pod": 1, "pods": []}
    oldest = {"instance": "i", "group": "g", "roles": [role], "first_epoch": 1, "epoch_limit": 2}
    assert Desired.from_json(oldest) == Desired("i", "g", (DesiredRole("a", "gloo", 1, 1),), 1, 2)
    report = parse_report(b'{"instance": "i", "roles": [{"name": "a", "step": "Ready"}]}')
    assert report == Report("i", roles=(RoleReport("a", Step.READY),))


def test_the_placement_digest_is_the_same_in_every_release_and_tells_who_holds_which_ranks():
    first, second = placed()
    assert (
        placement_digest([first, second]) == placement_digest([second, first]) == "da730010a59769f8"
    )
    swapped = [replace(first, first_rank=2), replace(second, first_rank=0)]
    assert placement_digest(swapped) != placement_digest([first, second])
