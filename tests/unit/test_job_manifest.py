"""How `kubectl collective submit` makes a job of a manifest."""

import pytest

from kubecollective import Error
from kubecollective.api import InvalidSpec
from kubecollective.plugin import job_manifest
from tests.unit import builders
from tests.unit.builders import JOB, ROLLOUT, WARM, WEIGHTS


def make(*roles, metadata=None, name="job", command=JOB["command"], role=None, ns=None, **fields):
    document = {"metadata": metadata, "spec": {"workers": list(roles or [WARM]), **fields}}
    return job_manifest.make(document, name, command, role, ns)


def test_a_warm_groups_manifest_becomes_a_job_without_what_only_warm_groups_have():
    job = make(WARM | {"actor": "tally:Tally"}, idleSuspendSeconds=60, image="sft:1")
    assert job.spec == builders.spec(JOB, image="sft:1")
    assert job.left_out == ["spec.idleSuspendSeconds", "spec.workers[0].actor"]


def test_a_manifest_may_have_what_only_jobs_have():
    assert make(timeouts={"runSeconds": 60}).spec.timeouts.run_seconds == 60


def test_the_command_replaces_the_manifests_own_or_is_that():
    assert make(JOB, command=["other"]).spec.workers[0].command == ["other"]
    assert make(JOB, command=[]).spec == builders.spec(JOB)


def test_only_the_chosen_role_gets_the_command():
    assert make(ROLLOUT, WARM, role="worker").spec == builders.spec(ROLLOUT, JOB)


def test_the_job_keeps_the_manifests_namespace_and_queue_but_not_its_identity():
    labels, applied = {"kueue.x-k8s.io/queue-name": "q"}, job_manifest._NOT_COPIED[0]
    metadata = {"name": "warm", "namespace": "team", "uid": "1", "labels": labels}
    job = make(metadata=metadata | {"annotations": {"note": "kept", applied: "{}"}})
    assert (job.name, job.namespace, job.labels) == ("job", "team", labels)
    assert job.annotations == {"note": "kept"}


@pytest.mark.parametrize(
    ("roles", "options", "message"),
    [
        ([WARM], {"command": []}, "give the command to run after --"),
        ([WARM], {"command": [""]}, "must start with a program"),
        ([WARM, ROLLOUT], {}, "choose one with --role"),
        ([WARM], {"role": "trainer"}, "no role 'trainer', only worker"),
        ([WARM, ROLLOUT], {"role": "worker", "links": [WEIGHTS]}, "only warm roles can be linked"),
        ([{"replica": 2}], {}, "replica: unknown field"),
        ([WARM], {"name": "My_Job"}, "lower-case"),
        ([WARM], {"metadata": {"namespace": "a"}, "ns": "b"}, "namespace a, and the command line"),
        ([WARM], {"metadata": {"labels": {"try": 2}}}, "put it in quotes"),
        ([WARM], {"metadata": ["name"]}, "must be a mapping"),
    ],
)
def test_what_cannot_become_a_job_is_refused_with_its_cause(roles, options, message):
    with pytest.raises((Error, InvalidSpec), match=message):
        make(*roles, **options)
