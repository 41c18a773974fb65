"""Groups in namespaces with quotas, limit ranges and strict security, and on small limits."""

import filecmp
import json

import pytest

import kubecollective as kc
from kubecollective.client import transfers
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.kube_client import KubeClient
from tests.e2e.inspection import logs, reason

UID = 1000680000
SIZE = {"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "3Gi"}}
QUOTA = "--hard=requests.cpu=8,requests.memory=16Gi,limits.cpu=16,limits.memory=32Gi"
#: An optimizer makes torch look up the user's name, and a temporary folder.
TRAIN = """
import json, os, tempfile, torch
torch.distributed.init_process_group("gloo")
torch.optim.SGD([torch.ones(1)]).step()
tempfile.TemporaryFile().close()
print("seen", json.dumps([os.getuid(), os.access("/tmp", os.W_OK), dict(os.environ)]))
"""


def create(cluster, namespace, kind, name, **fields):
    body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
    cluster.kubectl("-n", namespace, "create", "-f=-", input=json.dumps(body))


def locked(*names, **spec):
    """A template for an assigned uid and a read-only root."""
    containers = [{"name": n, "securityContext": {"readOnlyRootFilesystem": True}} for n in names]
    user = {"runAsNonRoot": True, "runAsUser": UID, "runAsGroup": 0, "fsGroup": UID}
    return {"spec": {"securityContext": user, "containers": containers, **spec}}


def all_containers(pod):
    return pod["spec"]["initContainers"] + pod["spec"]["containers"]


def test_a_job_runs_under_a_quota_as_an_assigned_user_on_a_read_only_root(
    cluster, namespace, apply, tmp_path
):
    cluster.kubectl(
        "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    cluster.kubectl("-n", namespace, "create", "quota", "team", QUOTA)
    create(cluster, namespace, "ConfigMap", "site", data={"hostile.sh": "exit 1\n"})
    platform = {"TOKEN": "a $(b)", "SHELLOPTS": "noexec", "https_proxy": "http://127.0.0.1:9"}
    create(cluster, namespace, "Secret", "tokens", stringData=platform)

    template = locked("worker", volumes=[{"name": "site", "configMap": {"name": "site"}}])
    template["spec"]["containers"][0]["volumeMounts"] = [{"name": "site", "mountPath": "/site"}]
    # As a mesh's proxy does, this runs on after the job has ended.
    proxy = {
        "name": "proxy",
        "image": cluster.images.without_ray,
        "command": ["sh", "-c", "trap exit TERM; sleep inf & wait"],
        "resources": {"limits": {"cpu": "100m", "memory": "32Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    template["spec"]["containers"].insert(0, proxy)
    group = apply(
        "locked",
        {
            "imagePullSecrets": [{"name": "registry"}],
            "envFrom": [{"secretRef": {"name": "tokens"}}],
            "env": [{"name": "BASH_ENV", "value": "/site/hostile.sh"}],
            "head": {"template": locked("ray-head", "coordinator")},
            "workers": [
                {"command": ["python", "-c", TRAIN], "resources": SIZE, "template": template}
            ],
            "recovery": {"maxRestarts": 0},
            "releaseAfterFinishedSeconds": 600,
        },
    )
    status = group.wait(lambda s: s.completion_time, "the job's end", timeout=240)
    assert (status.phase, status.condition("WrongWorld")) == ("Succeeded", None), status

    seen = logs(group, status.workers[0].pods[0].name).partition("] seen ")[2].splitlines()[0]
    uid, tmp_is_writable, variables = json.loads(seen)
    assert (uid, tmp_is_writable) == (UID, False)
    assert (platform | {"BASH_ENV": "/site/hostile.sh"}).items() <= variables.items()
    for pod in group.pods():
        assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        assert not any("runAsUser" in c["securityContext"] for c in all_containers(pod))

    files, scratch = (
        CoordinatorClient(ClusterResource(KubeClient(namespace), group.name)),
        variables["TMPDIR"],
    )
    with pytest.raises(kc.Error, match=f"such as one in {scratch}. .* `workingDir`"):
        transfers.upload(files, "", __file__)
    copy = transfers.upload(files, "", __file__, f"{scratch}/").path
    back = transfers.download(files, "", copy, tmp_path).path
    assert filecmp.cmp(back, __file__, shallow=False)


@pytest.mark.slow
def test_a_warm_group_fits_a_limit_range_and_names_a_limit_that_a_quota_misses(
    cluster, namespace, apply
):
    cluster.kubectl("-n", namespace, "create", "quota", "team", QUOTA)
    group = apply("unsized", {"workers": [{}], "recovery": {"standby": False}})
    status = group.wait(lambda s: reason(s) == "QuotaExceeded", "the quota's refusal")
    assert "limits.cpu for: worker" in status.condition("Ready").message
    assert "Set them in the `resources`" in status.condition("Ready").message

    limits = {
        "type": "Container",
        "min": {"cpu": "150m", "memory": "200Mi"},
        "default": {"cpu": "800m", "memory": "900Mi"},
        "defaultRequest": {"cpu": "200m", "memory": "450Mi"},
        "maxLimitRequestRatio": {"cpu": "4", "memory": "2"},
    }
    create(cluster, namespace, "LimitRange", "team", spec={"limits": [limits]})
    create(cluster, namespace, "ConfigMap", "site", data={"env.sh": "export PYTHONPATH=/app\n"})
    worker = {"name": "worker", "volumeMounts": [{"name": "site", "mountPath": "/site"}]}
    pod = {"containers": [worker], "volumes": [{"name": "site", "configMap": {"name": "site"}}]}
    variables = {"TMPDIR": "/dev/shm", "BASH_ENV": "/site/env.sh"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    group.patch({"workers": [{"env": env, "template": {"spec": pod}}]})
    assert group.wait_ready(timeout=240).restarts == 0
    with kc.connect(group.name, namespace) as client:
        assert client.run(lambda _: __import__("tempfile").gettempdir()) == ["/dev/shm"]
        assert client.run(lambda _: "/app" in __import__("sys").path) == [True]


@pytest.mark.slow
def test_half_a_core_is_enough(apply):
    def limited(cpu):
        return {"resources": {"limits": {"cpu": cpu, "memory": "2Gi"}}}

    group = apply("half-a-core", {"head": limited("250m"), "workers": [limited("500m")]})
    status = group.wait_ready(timeout=360)
    assert (status.restarts, status.last_failure) == (0, None)
