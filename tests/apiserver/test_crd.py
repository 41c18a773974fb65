"""The installed CRD, as the real API server enforces it."""

import json

import pytest
from kubernetes import client, config

from hack import pod_schema
from hack.groups import applied
from hack.paths import ROOT
from kubecollective.api import (
    API_VERSION,
    GROUP,
    KIND,
    PLURAL,
    VERSION,
    CollectiveGroup,
    GroupStatus,
    InvalidSpec,
    validate_spec,
)
from tests.spec_cases import ACCEPTED, BROKEN_RULES, EVERY_FIELD, MALFORMED, group, pod, role

NOWHERE = {"nodeSelector": {"no-such": "node"}}
UNSCHEDULABLE = {"workers": [NOWHERE], "head": NOWHERE}
NOW = "2026-01-02T03:04:05Z"
EVERY_STATUS_FIELD = {
    "observedGeneration": 1,
    "phase": "Recovering",
    "conditions": [
        {
            "type": "Ready",
            "status": "False",
            "reason": "RankDied",
            "message": "rank 11 died",
            "lastTransitionTime": NOW,
            "observedGeneration": 1,
        }
    ],
    "rayCluster": "demo",
    "backend": "nccl",
    "worldSize": 32,
    "readyRanks": 31,
    "epoch": 2**40,
    "restarts": 2,
    "workers": [
        {
            "role": "worker",
            "backend": "nccl",
            "worldSize": 32,
            "epoch": 7,
            "masterAddress": "10.0.3.7:41873",
            "pods": [{"name": "p", "node": "n", "firstRank": 8}],
            "spares": [{"name": "s", "node": "m", "ready": False, "message": "NoCUDA"}],
            "minReplicas": 2,
            "job": True,
            "hangDetection": True,
            "stopSeconds": 90,
            "stopped": True,
        }
    ],
    "links": [
        {
            "name": "weights",
            "backend": "gloo",
            "worldSize": 3,
            "ready": True,
            "epoch": 8,
            "masterAddress": "10.0.3.7:41874",
        }
    ],
    "verification": {"firstCollectiveSeconds": 3, "latencySeconds": 2e-5, "busBandwidth": 10**12},
    "lastFailure": {
        "role": "worker",
        "rank": 11,
        "pod": "p",
        "node": "n",
        "reason": "OOMKilled",
        "message": "out of memory",
        "logTail": "step 9\n\x1b[31mKilled\n",
        "exitCode": -9,
        "time": NOW,
    },
    "failures": [{"reason": "Hang", "message": "", "logTail": "", "lostSeconds": 25.5}],
    "progress": {
        "role": "worker",
        "step": 2**40,
        "snapshotStep": 7,
        "stepSeconds": 0.25,
        "gpuMemory": 80 << 30,
        "goodputPercent": 97,
        "straggler": {"role": "worker", "rank": 3, "pod": "p", "node": "n", "slowdownPercent": 22},
        "stall": {"since": NOW, "message": "no step", "stacks": "rank 0:\n"},
    },
    "history": {
        "startTime": NOW,
        "queuedSeconds": 1.5,
        "attempts": [{"role": "worker", "epoch": 7, "queuedSeconds": 0, "toStep": 2**40}],
        "earlier": [],
        "savedLogs": [{"role": "worker", "epoch": 7, "secret": "demo-log"}],
    },
    "avoidedNodes": ["n"],
    "cpuPods": {"ready": 1, "message": "Pod c: Insufficient cpu"},
    "packages": {
        "fromSpec": ["a"],
        "added": ["b"],
        "roles": [{"role": "worker", "pins": ["a==1", "b==2"]}],
        "specHash": "abc",
    },
    "specHash": "abc",
    "startTime": NOW,
    "leaseExpiryTime": NOW,
    "completionTime": NOW,
    "coordinator": {
        "pod": "head",
        "address": "10.0.3.1:8000",
        "secret": "demo-token",
        "instance": "i",
        "firstEpoch": 1,
        "epochLimit": 1000,
        "charged": 1,
        "recoveries": 4,
    },
    "secretUid": "uid",
}


def manifest(spec, name="demo"):
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def namespace(cluster):
    with cluster.namespace() as name:
        yield name


@pytest.fixture(scope="module")
def api(cluster):
    with config.new_client_from_config(str(cluster.kubeconfig)) as connection:
        yield client.CustomObjectsApi(connection)


@pytest.fixture(scope="module")
def create(api, namespace):
    def create(spec, name="demo", dry_run="All"):
        return api.create_namespaced_custom_object(
            *(GROUP, VERSION, namespace, PLURAL, manifest(spec, name)),
            dry_run=dry_run,
            field_validation="Strict",
        )

    return create


@pytest.fixture(scope="module")
def refusal(create):
    def refusal(spec, name="demo"):
        with pytest.raises(client.ApiException) as error:
            create(spec, name)
        assert error.value.status in (400, 422)
        return json.loads(error.value.body)

    return refusal


@pytest.fixture(scope="module")
def stored(create):
    """A real group, as its creation returned it."""
    return create(UNSCHEDULABLE, "stored", dry_run=None)


@pytest.mark.parametrize("spec", ACCEPTED.values(), ids=ACCEPTED)
def test_the_server_and_the_models_read_a_valid_spec_alike(create, spec):
    assert CollectiveGroup.model_validate(create(spec)).spec == validate_spec(spec)


def test_nothing_that_the_user_wrote_is_pruned(create):
    spec = create(EVERY_FIELD)["spec"]
    assert spec["workers"][0] == EVERY_FIELD["workers"][0]
    assert spec | {"workers": None} == EVERY_FIELD | {"workers": None}


def test_the_server_fills_in_the_defaults(create):
    assert create(role(gpu={}))["spec"] == {
        "workers": [
            {
                "role": "worker",
                "replicas": 1,
                "gpu": {"count": 1, "resourceName": "nvidia.com/gpu"},
                "defaultProcessGroup": True,
                "preload": False,
                "replicaStep": 1,
                "spares": 0,
            }
        ],
        "head": {"dashboard": False},
        "recovery": {
            "maxRestarts": 3,
            "hangTimeoutSeconds": 600,
            "standby": True,
            "healthyAfterSeconds": 600,
            "shrinkAfterSeconds": 30,
            "leaseSeconds": 10,
            "onStraggler": "Report",
        },
        "timeouts": {"provisioningSeconds": 900, "rendezvousSeconds": 120, "teardownSeconds": 30},
        "releaseAfterFinishedSeconds": 0,
        "suspend": False,
        "verification": {},
    }


@pytest.mark.parametrize(("spec", "field", "cure"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_broken_rule_is_refused_in_the_same_words_as_in_python(refusal, spec, field, cure):
    (cause,) = refusal(spec)["details"]["causes"]
    assert cause["field"] == f"spec.{field}"
    assert cure in cause["message"]
    with pytest.raises(InvalidSpec) as local:
        validate_spec(spec)
    assert cause["message"].endswith(local.value.problems[0].removeprefix(cause["field"]))


@pytest.mark.parametrize(("spec", "field"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_value_is_refused_by_name(refusal, spec, field):
    assert f"spec.{field}" in refusal(spec)["message"]


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        (group(env=[{"value": "1"}]), "spec.env[0].name"),
        (group(env=[{"name": "A", "value": 1}]), "spec.env[0].value"),
        (role(resources={"limits": {"memory": "4GB"}}), "spec.workers[0].resources.limits.memory"),
        (role(tolerations=[{"efect": "NoSchedule"}]), "spec.workers[0].tolerations[0].efect"),
        (role(template=pod(containers=[{"name": "worker"}] * 2)), "template.spec.containers[1]"),
    ],
)
def test_kubernetes_own_shapes_are_checked(refusal, spec, field):
    assert field in refusal(spec)["message"]


@pytest.mark.parametrize("mode", ["--server-side=false", "--server-side=true"])
def test_kubectl_refuses_a_typo_inside_the_pod_template(cluster, namespace, mode):
    spec = role(template=pod(containers=[{"name": "worker", "volumeMount": []}]))
    output = cluster.kubectl(
        *("apply", mode, "--dry-run=server", "-n", namespace, "-f-"),
        input=json.dumps(manifest(spec)),
        check=False,
    )
    assert ".volumeMount" in output
    assert "unknown field" in output or "field not declared in schema" in output


@pytest.mark.parametrize("name", ["1", "llama-3.1", "n" * 63])
def test_any_name_that_fits_a_label_is_accepted(create, name):
    assert create(role(), name)["metadata"]["name"] == name


def test_a_longer_name_is_refused(refusal):
    assert "shorten it to 63 characters" in refusal(role(), "n" * 64)["message"]


def test_the_largest_spec_stays_within_the_budget_for_running_the_rules(create):
    prefix = ".".join(["p" * 62] * 4)
    labels = {f"{prefix}/{n:063}": "v" * 63 for n in range(64)}
    big = {"nodeSelector": labels, "template": {"metadata": {"labels": labels}}}
    spec = {"workers": [big | {"role": f"r{n}"} for n in range(16)], "head": big, "cpuPods": big}
    assert len(create(spec)["spec"]["workers"]) == 16


def test_a_new_group_has_observed_no_generation(stored):
    assert stored["status"] == {"observedGeneration": -1}


@pytest.mark.parametrize("server_side", ["false", "true"])
def test_applying_again_changes_nothing_despite_the_defaults(cluster, namespace, server_side):
    def kubectl(*args):
        document = json.dumps(manifest(UNSCHEDULABLE, f"applied-{server_side}"))
        return cluster.kubectl(
            *args, f"--server-side={server_side}", "-n", namespace, "-f-", input=document
        )

    assert [kubectl("apply", "-o=jsonpath={.metadata.generation}") for _ in range(2)] == ["1", "1"]


def test_an_edit_is_held_to_the_rules_too(cluster, namespace, stored):
    patch = ("patch", "cg", "stored", "--type=merge", '--patch={"spec":{"backend":"nccl"}}')
    assert "set gpu.count" in cluster.kubectl(*patch, "-n", namespace, check=False)


@pytest.fixture
def try_status(api, namespace, stored):
    """Replace the status in a dry run, which the live operator cannot race with."""

    def try_status(status, accept="application/json"):
        return api.patch_namespaced_custom_object_status(
            *(GROUP, VERSION, namespace, PLURAL, "stored"),
            [{"op": "add", "path": "/status", "value": status}],
            dry_run="All",
            field_validation="Strict",
            _content_type="application/json-patch+json",
            _headers={"Accept": accept},
        )

    return try_status


@pytest.mark.parametrize("status", [EVERY_STATUS_FIELD, GroupStatus().to_dict()])
def test_a_status_comes_back_as_it_was_written(try_status, status):
    assert try_status(GroupStatus.model_validate(status).to_dict())["status"] == status


def test_the_table_shows_the_state_and_its_wide_form_the_reason(try_status):
    table = try_status(EVERY_STATUS_FIELD, "application/json;as=Table;v=v1;g=meta.k8s.io")
    columns = table["columnDefinitions"]
    row = dict(zip([c["name"] for c in columns], table["rows"][0]["cells"], strict=True))
    assert row.pop("Age")
    assert row == {
        "Name": "stored",
        "Phase": "Recovering",
        "Ready": 31,
        "Ranks": 32,
        "Backend": "nccl",
        "Epoch": 2**40,
        "Restarts": 2,
        "Step": 2**40,
        "Goodput%": 97,
        "Straggler": 3,
        "Message": "rank 11 died",
    }
    assert [c["name"] for c in columns if c["priority"]] == ["Message"]


def test_kubectl_explains_a_field(cluster):
    assert "Ranks in each pod" in cluster.kubectl("explain", "cg.spec.workers.ranksPerPod")


def test_the_plain_crd_can_be_applied_client_side(cluster):
    output = cluster.kubectl("apply", "--dry-run=server", "-f", str(ROOT / "crds"))
    assert f"{PLURAL}.{GROUP}" in output


def test_the_stored_pod_schema_is_the_api_servers_own(local_cluster):
    openapi = json.loads(local_cluster.kubectl("get", "--raw", "/openapi/v3/api/v1"))
    assert pod_schema.extract(openapi) == pod_schema.load()


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        (role(replicas=2, minReplicas=2), ""),
        (role(replicas=2, minReplicas=2, replicaStep=2), "multiple of replicaStep"),
        ({"workers": [{"role": "a"}, {"role": "b"}]}, "only a group of one role"),
    ],
)
def test_kubectl_scale_sets_the_only_roles_replicas_or_says_why_not(
    cluster, namespace, spec, refusal
):
    with applied(cluster, namespace, "scaled", spec | {"suspend": True}) as group:
        said = group.kubectl("scale", "cg", group.name, "--replicas=3", check=False)
        assert (refusal or "scaled scaled") in said
        if not refusal:
            moved = group.wait_for_version(
                lambda seen: seen.group.spec.workers[0].replicas == 3, "the operator", 30
            )
            assert moved.group.spec.replicas is None
