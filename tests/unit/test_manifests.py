"""The objects that the operator creates for a group, their names, and the spec hash."""

import copy
import json
import random
import re

import pytest

from kubecollective_operator.manifests.disruption import disruption_budget
from kubecollective_operator.manifests.merge import merge
from kubecollective_operator.manifests.raycluster import ray_cluster
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import ObservedCluster
from tests.unit.builders import SECRET, SETTINGS, WARM, group, spec

GPU_TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}


def groups(*roles, **fields):
    """The head's part of the RayCluster, and then each role's."""
    cluster = ray_cluster(group(*roles, **fields), SETTINGS, SECRET)["spec"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def pods(*roles, **fields):
    return [part["template"]["spec"] for part in groups(*roles, **fields)]


def env(container):
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container["env"]}


def named(*entries):
    return [{"name": name, **fields} for name, fields in entries]


MERGES = {
    "maps merge, and the override wins": (
        {"nodeSelector": {"a": "1", "b": "1"}},
        {"nodeSelector": {"b": "2", "c": "2"}},
        {"nodeSelector": {"a": "1", "b": "2", "c": "2"}},
    ),
    "a plain list is replaced": ({"drop": ["ALL"]}, {"drop": ["NET_RAW"]}, {"drop": ["NET_RAW"]}),
    "containers merge by name, and the defaults stay first": (
        {"containers": named(("worker", {"image": "a", "tty": True}))},
        {"containers": named(("proxy", {}), ("worker", {"image": "b"}))},
        {"containers": named(("worker", {"image": "b", "tty": True}), ("proxy", {}))},
    ),
    "a variable is replaced whole, and the overrides keep their order": (
        {"env": named(("A", {"value": "1"}), ("B", {"value": "1"}))},
        {"env": named(("C", {"value": "2"}), ("A", {"valueFrom": {}}))},
        {"env": named(("B", {"value": "1"}), ("C", {"value": "2"}), ("A", {"valueFrom": {}}))},
    ),
    "a volume never gets two sources": (
        {"volumes": named(("shm", {"emptyDir": {}}))},
        {"volumes": named(("shm", {"hostPath": {"path": "/x"}}))},
        {"volumes": named(("shm", {"hostPath": {"path": "/x"}}))},
    ),
    "a path never gets two mounts": (
        {"volumeMounts": named(("ours", {"mountPath": "/dev/shm"}))},
        {"volumeMounts": named(("theirs", {"mountPath": "/dev/shm"}))},
        {"volumeMounts": named(("theirs", {"mountPath": "/dev/shm"}))},
    ),
    "a probe never gets two handlers": (
        {"readinessProbe": {"tcpSocket": {"port": 1}}},
        {"readinessProbe": {"exec": {"command": ["true"]}}},
        {"readinessProbe": {"exec": {"command": ["true"]}}},
    ),
    "a probe that is only tuned keeps its handler": (
        {"readinessProbe": {"tcpSocket": {"port": 1}, "periodSeconds": 2}},
        {"readinessProbe": {"periodSeconds": 9}},
        {"readinessProbe": {"tcpSocket": {"port": 1}, "periodSeconds": 9}},
    ),
    "tolerations add up, each once": (
        {"tolerations": [{"key": "a"}]},
        {"tolerations": [{"key": "b"}, {"key": "a"}]},
        {"tolerations": [{"key": "a"}, {"key": "b"}]},
    ),
}


@pytest.mark.parametrize(("defaults", "overrides", "merged"), MERGES.values(), ids=MERGES)
def test_a_template_merges_as_kubernetes_users_expect(defaults, overrides, merged):
    before = copy.deepcopy((defaults, overrides))
    assert merge(defaults, overrides) == merged
    assert merge(merged, overrides) == merged
    assert (defaults, overrides) == before


def test_a_gpu_role_gets_its_limit_selector_and_toleration_beside_the_users_own():
    role = {
        "replicas": 3,
        "gpu": {"count": 8, "product": "H100"},
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "spot"}],
        "resources": {"limits": {"memory": "1Gi"}},
    }
    _, workers = groups(role)
    pod = workers["template"]["spec"]
    assert pod["containers"][0]["resources"] == {
        "limits": {"memory": "1Gi", "nvidia.com/gpu": "8"},
        "requests": {"nvidia.com/gpu": "8"},
    }
    assert pod["nodeSelector"] == {"pool": "a", "nvidia.com/gpu.product": "H100"}
    assert pod["tolerations"] == [{"key": "spot"}, GPU_TAINT]
    assert pod["containers"][0]["image"] == SETTINGS.gpu_worker_image
    assert workers["rayStartParams"]["num-gpus"] == "8"
    assert workers["replicas"] == workers["minReplicas"] == workers["maxReplicas"] == 3


def test_another_vendors_resource_is_asked_for_and_tolerated():
    _, pod = pods({"gpu": {"count": 2, "resourceName": "amd.com/gpu"}})
    assert pod["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "2"}
    assert pod["tolerations"] == [GPU_TAINT | {"key": "amd.com/gpu"}]


def test_a_template_cannot_change_how_many_gpus_the_ranks_get():
    worker = {"name": "worker", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    _, pod = pods({"gpu": {"count": 4}, "template": {"spec": {"containers": [worker]}}})
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}


def test_the_head_and_cpu_roles_take_no_gpu_and_see_none():
    head, cpu, _ = groups({"role": "cpu"}, {"role": "gpu", "gpu": {"count": 8}})
    for part in (head, cpu):
        assert "nvidia.com" not in json.dumps(part)
        assert part["rayStartParams"]["num-gpus"] == "0"
        for container in part["template"]["spec"]["containers"]:
            assert env(container)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_every_pod_has_the_token_a_large_shm_and_no_kubernetes_credentials():
    for pod in pods():
        assert pod["automountServiceAccountToken"] is False
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for container in pod["containers"]:
            assert env(container)["RAY_AUTH_TOKEN"]["secretKeyRef"]["name"] == SECRET
            mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
            assert volumes[mounts["/dev/shm"]]["emptyDir"] == {"medium": "Memory"}


def test_a_role_that_names_a_service_account_gets_its_token():
    _, pod = pods({"template": {"spec": {"serviceAccountName": "trainer"}}})
    assert pod["automountServiceAccountToken"] is True


@pytest.mark.parametrize(
    ("role", "fields", "user"),
    [
        ({}, {}, 1000),
        ({}, {"image": "theirs:1"}, None),
        ({"template": {"spec": {"securityContext": {"runAsUser": 0}}}}, {}, None),
    ],
    ids=["our image", "their image", "their user"],
)
def test_a_user_is_chosen_only_for_our_own_image(role, fields, user):
    _, pod = pods(role, **fields)
    assert pod["containers"][0]["securityContext"].get("runAsUser") == user


def test_no_text_of_the_users_reaches_a_command_line():
    text = "$(marker); `marker`"
    role = {"role": "marker", "command": [text], "gpu": {"product": "marker"}}
    for part in groups(role, name="marker", image="marker", env=[{"name": "A", "value": text}]):
        pod = part["template"]["spec"]
        commands = [
            (c["command"], c.get("args")) for c in pod["containers"] + pod["initContainers"]
        ]
        assert "marker" not in json.dumps([part["rayStartParams"], commands])
        assert all(re.fullmatch(r"[a-z0-9]+", value) for value in part["rayStartParams"].values())


def test_building_the_manifests_changes_neither_the_group_nor_the_next_manifest():
    plain = copy.deepcopy(groups())
    worker = {"name": "worker", "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    custom = group({"gpu": {}, "template": {"spec": {"containers": [worker]}}})
    before = custom.model_copy(deep=True)
    ray_cluster(custom, SETTINGS, SECRET)
    assert (custom, groups()) == (before, plain)


def test_the_disruption_budget_covers_every_pod_and_allows_no_eviction():
    budget = disruption_budget(
        group(WARM, {"role": "b"}), ObservedCluster("demo", "uid", "group-uid")
    )
    assert budget["spec"]["minAvailable"] == 4
    for part in groups(WARM, {"role": "b"}):
        labels = part["template"]["metadata"]["labels"]
        assert budget["spec"]["selector"]["matchLabels"].items() <= labels.items()


def test_every_object_name_gives_a_cluster_name_of_its_own_that_kuberay_takes():
    rng = random.Random(0)
    given = {"a", "7", "7up", "a.b", "a-b", "a" * 41, "a" * 42, "a" * 62 + "b", "a" * 63}
    while len(given) < 2000:
        middle = rng.choices(["a", "0", "-a", ".0"], k=rng.randint(0, 31))
        given.add(rng.choice("a0") + "".join(middle))
    made = {names.cluster_name(name) for name in given}
    assert len(made) == len(given)
    assert all(re.fullmatch(r"[a-z]([-a-z0-9]{0,39}[a-z0-9])?", name) for name in made)
    assert names.cluster_name("demo") == "demo"


def test_the_spec_hash_and_derived_names_never_change_since_that_would_replace_running_groups():
    role = {"role": "trainer", "replicas": 4, "gpu": {"count": 8}, "command": ["python", "a.py"]}
    assert names.spec_hash(spec()) == "737308da57e4d3d9"
    assert names.spec_hash(spec(role, image="sft:1", topologyKeys=["zone"])) == "36c4a2ed7060327e"
    assert names.cluster_name("7.up") == "cg-7-up-160759ff"


def test_defaults_that_the_api_server_fills_in_leave_the_spec_hash_alone():
    assert names.spec_hash(spec(*spec().to_dict()["workers"], head={})) == names.spec_hash(spec())
