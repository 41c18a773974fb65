"""The chart, as Helm renders it and as the API server authorizes and admits it."""

import json
import shutil

import pytest
import yaml

from hack.cluster.chart import FOLDER, NAMESPACE
from hack.errors import CommandError
from hack.paths import ROOT
from hack.waiting import wait_for
from kubecollective.version import __version__

OPERATOR_MAY = {
    "collectivegroups": {"get", "list", "watch", "patch"},
    "collectivegroups/status": {"patch", "update"},
    "collectivegroups/finalizers": {"update"},
    "rayclusters": {"get", "create", "patch", "delete"},
    "networkpolicies": {"get", "list", "watch", "create", "patch", "delete"},
    "pods": {"get", "list", "watch", "patch", "delete"},
    "secrets": {"create"},
    "events": {"list", "create"},
    "poddisruptionbudgets": {"get", "list", "watch", "create", "delete"},
    "limitranges": {"list"},
    "resourcequotas": {"list"},
    "workloads": {"list"},
    "nodes": {"get"},
}


def at_home(name):
    return {
        "secrets[kubecollective-key]": {"get"},
        "leases": {"create"},
        f"leases[{name}]": {"get", "update"},
    }


@pytest.fixture(scope="module")
def namespace(cluster):
    with cluster.namespace() as name:
        yield name


def render(cluster, values=None, namespace="ops"):
    return cluster.helm(
        *("template", "kubecollective", str(FOLDER), "-n", namespace, "--values=-"),
        input=json.dumps(values or {}),
    )


def only(kind, rendered):
    objects = yaml.load_all(rendered, yaml.CSafeLoader)
    (found,) = (each for each in objects if each and each["kind"] == kind)
    return found


def rights(cluster, user, namespace):
    """Ask the API server what a user may do there, beyond what anybody may."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    answer = cluster.kubectl(
        "create", "-f-", "-o=json", "--validate=false", f"--as={user}", input=json.dumps(review)
    )
    found = {}
    for rule in json.loads(answer)["status"]["resourceRules"]:
        names = "".join(f"[{name}]" for name in rule.get("resourceNames", []))
        for resource in rule["resources"]:
            if not resource.startswith("selfsubject"):
                found.setdefault(resource + names, set()).update(rule["verbs"])
    return found


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((FOLDER / "Chart.yaml").read_text())
    values = yaml.safe_load((FOLDER / "values.yaml").read_text())
    release = __version__
    assert chart["version"] == chart["appVersion"] == release
    assert values["workerImage"].endswith(f":{release}-cpu")
    assert values["gpuWorkerImage"].endswith(f":{release}-cuda")


def test_it_renders_the_same_every_time(cluster):
    values = {"monitoring": {"serviceMonitor": True, "alerts": True, "labels": {"a": "b"}}}
    assert render(cluster, values) == render(cluster, values)


def test_its_crd_is_the_plain_one(cluster):
    plain = only("CustomResourceDefinition", next((ROOT / "crds").iterdir()).read_text())
    assert only("CustomResourceDefinition", render(cluster))["spec"] == plain["spec"]
    assert "CustomResourceDefinition" not in render(cluster, {"crd": {"install": False}})


def test_every_value_reaches_the_pod(cluster):
    for_the_pod = {
        "imagePullSecrets": [{"name": "pull"}],
        "nodeSelector": {"spot": "true"},
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "high",
    }
    resources = {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"memory": "2Gi"}}
    values = for_the_pod | {
        "image": {"repository": "registry.example:5000/op", "tag": "1.10", "pullPolicy": "Never"},
        "workerImage": "registry.example/cpu",
        "gpuWorkerImage": "registry.example/gpu",
        "watchNamespace": "2024",
        "logLevel": "DEBUG",
        "resources": resources,
    }
    pod = only("Deployment", render(cluster, values))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {name: pod[name] for name in for_the_pod} == for_the_pod
    assert container["resources"] == resources
    assert container["image"] == "registry.example:5000/op:1.10"
    assert container["imagePullPolicy"] == "Never"
    assert {each["name"]: each["value"] for each in container["env"]} == {
        "KUBECOLLECTIVE_NAMESPACE": "ops",
        "KUBECOLLECTIVE_LEASE": "kubecollective",
        "KUBECOLLECTIVE_WATCH_NAMESPACE": "2024",
        "KUBECOLLECTIVE_RUNTIME_IMAGE": "registry.example:5000/op:1.10",
        "KUBECOLLECTIVE_RUNTIME_PULL_POLICY": "Never",
        "KUBECOLLECTIVE_IMAGE_PULL_SECRETS": "pull,",
        "KUBECOLLECTIVE_WORKER_IMAGE": "registry.example/cpu",
        "KUBECOLLECTIVE_GPU_WORKER_IMAGE": "registry.example/gpu",
        "KUBECOLLECTIVE_LOG_LEVEL": "DEBUG",
    }


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"watchNamespaces": "a"}, "watchNamespaces"),
        ({"watchNamespace": "a,b"}, "watchNamespace"),
        ({"image": {"repository": "registry.example/op:1"}}, "repository"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"workerImage": ""}, "workerImage"),
        ({"logLevel": "loud"}, "logLevel"),
    ],
)
def test_a_wrong_value_is_refused_by_name(cluster, values, named):
    with pytest.raises(CommandError, match=rf"(?s)specifications of the schema.*{named}"):
        render(cluster, values)


def test_the_operators_pod_is_admitted_at_the_restricted_level(cluster, namespace):
    cluster.kubectl("label", "ns", namespace, "pod-security.kubernetes.io/enforce=restricted")
    spec = only("Deployment", render(cluster))["spec"]["template"]["spec"]
    spec["serviceAccountName"] = "default"
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}

    def admit():
        create = ("create", "--dry-run=server", "-f-", "-n", namespace)
        return cluster.kubectl(*create, input=json.dumps(pod), check=False)

    assert "pod/operator created" in admit()
    del spec["securityContext"]
    assert "violates PodSecurity" in admit()


def test_the_operator_has_these_rights_and_no_more(cluster, namespace):
    operator = f"system:serviceaccount:{NAMESPACE}:kubecollective"
    assert rights(cluster, operator, namespace) == OPERATOR_MAY
    assert rights(cluster, operator, NAMESPACE) == OPERATOR_MAY | at_home("kubecollective")


def test_viewers_read_groups_and_editors_change_them_but_neither_writes_status(cluster, namespace):
    for role in ("view", "edit"):
        bind = ("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}-user")
        cluster.kubectl(*bind, "-n", namespace)
    viewer = wait_for(lambda: rights(cluster, "view-user", namespace), "the viewer's rights")
    editor = wait_for(lambda: rights(cluster, "edit-user", namespace), "the editor's rights")
    read = {"get", "list", "watch"}
    assert "patch" in editor["collectivegroups/scale"]
    assert viewer["collectivegroups"] == editor["collectivegroups/status"] == read
    assert "secrets" not in viewer
    assert editor["collectivegroups"] >= read | {"create", "update", "patch", "delete"}


@pytest.fixture
def twin(cluster, namespace, tmp_path):
    """A copy of the chart for a resource of another name, so that the real CRD is left alone."""
    folder = shutil.copytree(FOLDER, tmp_path / "chart")
    crd = folder / "templates/crd.yaml"
    text = crd.read_text().replace("- cg\n", "- twin\n")
    crd.write_text(text.replace("collectivegroup", "twingroup").replace("CollectiveGroup", "Twin"))
    yield folder
    cluster.helm("uninstall", namespace, "-n", namespace, "--ignore-not-found")
    cluster.kubectl("delete", "crd", "twingroups.kubecollective.io", "--ignore-not-found")


def test_a_one_namespace_release_upgrades_its_crd_and_leaves_it_behind(cluster, namespace, twin):
    def install(watched):
        cluster.helm(
            *("upgrade", "--install", namespace, str(twin), "-n", namespace),
            *(f"--set=watchNamespace={watched}", "--set=nodeSelector.no-such=node"),
        )

    def first_column():
        path = "{.spec.versions[0].additionalPrinterColumns[0].name}"
        return cluster.kubectl("get", "crd", "twingroups.kubecollective.io", f"-o=jsonpath={path}")

    operator = f"system:serviceaccount:{namespace}:{namespace}-kubecollective"
    with cluster.namespace() as watched:
        install(watched)
        wait_for(lambda: rights(cluster, operator, watched) == OPERATOR_MAY, "the Role's rights")
        assert rights(cluster, operator, "default") == {"nodes": {"get"}}
        assert rights(cluster, operator, namespace) == at_home(f"{namespace}-kubecollective") | {
            "nodes": {"get"},
            "secrets": {"create"},
        }
        assert first_column() == "Phase"

        crd = twin / "templates/crd.yaml"
        crd.write_text(crd.read_text().replace("name: Phase", "name: Upgraded"))
        install(watched)
        assert first_column() == "Upgraded"

        cluster.helm("uninstall", namespace, "-n", namespace)
        wait_for(lambda: not rights(cluster, operator, watched), "the operator's rights to go")
        assert first_column() == "Upgraded"
