"""What Flux, Helm and Argo CD make of the statuses that the operator really writes."""

import json
import re

import pytest
import yaml
from lupa import lua51

from hack.paths import ROOT
from hack.simulation.simulation import groups
from hack.waiting import wait_for
from kubecollective.version import __version__
from kubecollective_worker.contracts.protocol import Step
from tests.operations.steps import SMALL, form

EXAMPLES = ROOT / "examples" / "gitops"
JOB = SMALL | {"workers": [{"replicas": 1, "command": ["python", "train.py"]}]}

#: For each state, its health according to kstatus and to Argo CD.
HEALTH = {
    "unseen": ("InProgress", "Progressing"),
    "Pending": ("InProgress", "Progressing"),
    "Provisioning": ("InProgress", "Progressing"),
    "Initializing": ("InProgress", "Progressing"),
    "Ready": ("Current", "Healthy"),
    "Recovering": ("InProgress", "Progressing"),
    "Suspended": ("Current", "Suspended"),
    "idle": ("Current", "Healthy"),
    "Succeeded": ("Current", "Healthy"),
    "Failed": ("Failed", "Degraded"),
    "stalled": ("Failed", "Degraded"),
    "Terminating": ("InProgress", "Progressing"),
}


def state(group):
    status = group["status"]
    true = {found["type"] for found in status.get("conditions", []) if found["status"] == "True"}
    if status["observedGeneration"] != group["metadata"]["generation"]:
        return "unseen"
    if "Stalled" in true and status["phase"] != "Failed":
        return "stalled"
    if status["phase"] == "Suspended":
        return "Suspended" if group["spec"].get("suspend") else "idle"
    return status["phase"]


@pytest.fixture(scope="module")
def recorded(simulation):
    """Every version of some groups that went, between them, through every state."""
    namespace = simulation.namespace("lives")

    def reach(name, wanted):
        versions = simulation.history[namespace, name]
        wait_for(lambda: versions and state(versions[-1]) == wanted, f"{name} to be {wanted}")

    def tell(name, do):
        simulation.with_coordinator(namespace, name, do)

    with simulation.operator(watch_namespace=namespace):
        form(simulation, namespace, "done", "failed", spec=JOB)
        form(simulation, namespace, "paused", "deleted")
        form(simulation, namespace, "idle", spec=SMALL | {"idleSuspendSeconds": 1})
        form(simulation, namespace, "stalled", spec=SMALL | {"timeouts": {"rendezvousSeconds": 1}})
        tell("done", lambda it: it.enter(Step.SUCCEEDED))
        tell("failed", lambda it: it.fail("RankDied", fatal=True))
        tell("stalled", lambda it: it.fail("RankDied"))
        tell("idle", lambda it: it.become_idle())
        simulation.call("PATCH", f"{groups(namespace)}/paused", {"spec": {"suspend": True}})
        simulation.call("DELETE", f"{groups(namespace)}/deleted")
        ends = {"done": "Succeeded", "failed": "Failed", "paused": "Suspended"}
        for name, end in (ends | {"idle": "idle", "stalled": "stalled"}).items():
            reach(name, end)
        simulation.call("PATCH", f"{groups(namespace)}/paused", {"spec": {"suspend": False}})
        reach("paused", "Ready")
    versions = [
        v for key, kept in list(simulation.history.items()) if key[0] == namespace for v in kept
    ]
    assert {state(version) for version in versions} == set(HEALTH)
    return versions


def test_argo_cds_health_check_reads_every_status_rightly(recorded):
    (script,) = yaml.safe_load((EXAMPLES / "argocd/health-patch.yaml").read_text())["data"].values()
    lua = lua51.LuaRuntime()
    # Argo CD runs Lua 5.1, without most of its libraries.
    evaluate = lua.eval(
        "function(code, obj) return setfenv(loadstring(code), {obj=obj, ipairs=ipairs})() end"
    )
    for version in recorded:
        health = evaluate(script, lua.table_from(version, recursive=True))
        assert health.status == HEALTH[state(version)][1], version
        assert health.message
    bare = {"metadata": {"generation": 1}, "spec": {}}
    assert evaluate(script, lua.table_from(bare, recursive=True)).status == "Progressing"


def test_kstatus_reads_every_status_rightly(simulation, recorded, tmp_path):
    """Helm's --wait is Flux's kstatus. Each kind of status is put on a group that nobody serves."""

    def kind(version):
        found = version["status"].get("conditions", [])
        return (
            state(version),
            version["status"].get("phase"),
            *((c["type"], c["status"]) for c in found),
        )

    namespace, expected, manifests = simulation.namespace("replayed"), {}, {}
    for number, version in enumerate({kind(version): version for version in recorded}.values()):
        name = f"{state(version).lower()}{number}"
        expected[name] = HEALTH[state(version)][0]
        manifests[name] = {key: version[key] for key in ("apiVersion", "kind", "spec")}
        manifests[name]["metadata"] = {"name": name}
        simulation.call("POST", groups(namespace), manifests[name])
        lag = version["metadata"]["generation"] - version["status"]["observedGeneration"]
        status = version["status"] | {"observedGeneration": 1 - lag}
        simulation.call("PATCH", f"{groups(namespace)}/{name}/status", {"status": status})

    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: replay, version: 0.0.0}")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/groups.yaml").write_text(yaml.safe_dump_all(manifests.values()))

    def reported_health(seconds):
        said = simulation.cluster.helm(
            *("upgrade", "--install", "replay", str(tmp_path), "--namespace", namespace),
            *("--take-ownership", "--wait=watcher", f"--timeout={seconds}s"),
            check=False,
        )
        print(said)
        unready = dict(
            re.findall(r"CollectiveGroup/replayed/(\w+) not ready\. status: (\w+)", said)
        )
        return {name: unready.get(name, "Current") for name in manifests}

    # On a busy machine, Helm may run out of time before it has looked at them all.
    attempts = map(reported_health, (2, 10, 60))
    assert next(found for found in attempts if "Unknown" not in found.values()) == expected


@pytest.mark.parametrize("how", [(), ("--server-side",)], ids=["client-side", "server-side"])
def test_the_kustomize_example_shows_no_drift_through_a_groups_life(simulation, start, how):
    if not simulation.cluster.kubectl("get", "namespace/training", "--ignore-not-found"):
        simulation.namespace("training")
    example = (*how, "--kustomize", str(EXAMPLES / "groups/production"))
    start(watch_namespace="training")
    simulation.history.pop(("training", "shared"), None)
    simulation.cluster.kubectl("apply", *example)
    for phase, do in (
        ("Ready", lambda it: it.fail("RankDied")),
        ("Recovering", lambda it: it.fail("RankDied", fatal=True)),
        ("Failed", lambda it: None),
    ):
        simulation.wait_for_phase(phase, "training", "shared")
        # kubectl reads the object twice, and shows a status written in between. Drift would last.
        wait_for(lambda: not simulation.cluster.kubectl("diff", *example, check=False), "no drift")
        simulation.with_coordinator("training", "shared", do)

    versions = simulation.history["training", "shared"]
    assert {version["metadata"]["generation"] for version in versions} == {1}
    spec = versions[-1]["spec"]
    assert spec["image"] == f"registry.example/ml/kubecollective-worker:{__version__}-cpu"
    assert spec["workers"][0]["replicas"] == 4
    simulation.cluster.kubectl(
        "delete", "collectivegroup/shared", "-n", "training", "--timeout=60s"
    )


def documents(path):
    return {each["kind"]: each for each in yaml.safe_load_all((EXAMPLES / path).read_text())}


def test_the_flux_and_argo_cd_examples_are_valid_and_deploy_the_same(simulation, integrations):
    flux = documents("flux/operator.yaml") | documents("flux/groups.yaml")
    operator, our_groups = (
        documents(f"argocd/{name}.yaml")["Application"] for name in ("operator", "groups")
    )
    for manifest in (flux["GitRepository"], flux["HelmRelease"], operator, our_groups):
        integrations(manifest)

    release, source = flux["HelmRelease"]["spec"], operator["spec"]["source"]
    assert release["chart"]["spec"]["chart"] == source["path"]
    assert release["values"] == source["helm"]["valuesObject"]
    template = ("template", str(ROOT / source["path"]), "--values=-")
    assert "localhost/" not in simulation.cluster.helm(
        *template, input=json.dumps(release["values"])
    )

    path = flux["Kustomization"]["spec"]["path"]
    assert path == our_groups["spec"]["source"]["path"]
    assert "kind: CollectiveGroup" in simulation.cluster.kubectl("kustomize", str(ROOT / path))
