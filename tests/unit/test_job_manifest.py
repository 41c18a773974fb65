"""How `kubectl collective submit` makes a job of a manifest."""

import pytest

from hack import paths
from kubecollective import Error
from kubecollective.api import GROUP_LABEL, ROLE_LABEL, InvalidSpec
from kubecollective.plugin import job_manifest, manifest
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


def from_example(path):
    with (paths.ROOT / "examples" / path).open("rb") as file:
        return job_manifest.make(manifest.read_document(file), "job", ["train"], None, None)


@pytest.mark.parametrize(
    "path",
    ["smallest.yaml", "gpu.yaml", "dra.yaml", "actor/group.yaml", "rdma/efa.yaml"],
)
def test_the_warm_examples_become_jobs(path):
    assert [role.command for role in from_example(path).spec.workers] == [["train"]]


def test_the_elastic_examples_pods_still_avoid_each_other_under_a_new_name():
    affinity = from_example("elastic/group.yaml").spec.workers[0].template["spec"]["affinity"]
    (term,) = affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["labelSelector"] == {"matchLabels": {GROUP_LABEL: "job", ROLE_LABEL: "worker"}}


def test_only_the_groups_own_name_changes_in_a_selector():
    def spread(own):
        selector = {
            "matchLabels": {GROUP_LABEL: "other", "app": "warm"},
            "matchExpressions": [
                {"key": GROUP_LABEL, "operator": "In", "values": [own, "other"]},
                {"key": "app", "operator": "In", "values": ["warm"]},
            ],
        }
        return {"spec": {"topologySpreadConstraints": [{"labelSelector": selector}]}}

    job = make(metadata={"name": "warm"}, cpuPods={"template": spread("warm")})
    assert job.spec.cpu_pods.template == spread("job")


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
