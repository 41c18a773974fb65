"""`kubectl collective submit` against the real API server: it makes a whole job, or nothing."""

import base64
import json
import os
import signal

import pytest

from hack.waiting import wait_for
from kubecollective import Error
from kubecollective.client.kube_client import ApiError, KubeClient
from kubecollective.plugin import job_manifest, submit
from kubecollective_worker.contracts.submitted_code import KEY, PART_BYTES

#: It stays suspended, so that these tests start no pod.
MANIFEST = {"spec": {"workers": [{}], "suspend": True}}
ARCHIVE = bytes(range(251)) * (PART_BYTES // 200)


@pytest.fixture
def kube(cluster, namespace):
    return KubeClient(namespace, kubeconfig=cluster.kubeconfig)


def create(kube, command="train"):
    return submit.create(kube, job_manifest.make(MANIFEST, "job", [command], None, None), ARCHIVE)


def objects(cluster, namespace):
    return json.loads(cluster.kubectl("-n", namespace, "get", "cg,secrets", "-o=json"))["items"]


def test_the_charts_role_for_editors_is_enough_and_the_code_goes_with_its_job(
    cluster, namespace, kube
):
    role = "--clusterrole=kubecollective-edit"
    cluster.kubectl("-n", namespace, "create", "serviceaccount", "user")
    cluster.kubectl(
        "-n", namespace, "create", "rolebinding", "user", role, f"--serviceaccount={namespace}:user"
    )
    ask = ("auth", "can-i", "create", "secrets", f"--as=system:serviceaccount:{namespace}:user")
    wait_for(lambda: "yes" in cluster.kubectl("-n", namespace, *ask, check=False), "the rights")
    own = kube.url_and_headers

    def as_user(*arguments):
        url, headers = own(*arguments)
        return url, headers | {"Impersonate-User": f"system:serviceaccount:{namespace}:user"}

    kube.url_and_headers = as_user
    job = create(kube)
    assert not job["metadata"].get("annotations")
    parts = [kube.request("GET", kube.path("secrets", n)) for n in job["spec"]["code"]["secrets"]]
    assert b"".join(base64.b64decode(part["data"][KEY]) for part in parts) == ARCHIVE
    assert [part["immutable"] for part in parts] == [True, True]

    def stored():
        return [(o["metadata"]["uid"], o.get("spec")) for o in objects(cluster, namespace)]

    before = stored()
    with pytest.raises(Error, match=r"group job already exists\. Choose another name"):
        create(kube, "other")
    assert stored() == before
    cluster.kubectl("-n", namespace, "delete", "cg", "job")
    wait_for(lambda: not stored(), "the Secrets to go")


def test_a_quota_that_refuses_the_second_secret_leaves_nothing(cluster, namespace, kube):
    cluster.kubectl("-n", namespace, "create", "quota", "team", "--hard=secrets=1")
    wait_for(
        lambda: kube.request("GET", kube.path("resourcequotas", "team"))["status"], "the quota"
    )
    with pytest.raises(Error, match=r"cannot store the code of job in a Secret: .*exceeded quota"):
        create(kube)
    wait_for(lambda: not objects(cluster, namespace), "the job and its Secret to go")


@pytest.mark.parametrize(
    ("requests", "fault"), [(1, "lost answer"), (2, signal.SIGINT), (4, signal.SIGTERM)]
)
def test_a_submit_that_is_cut_short_leaves_nothing(cluster, namespace, kube, requests, fault):
    request, answers = kube.request, []

    def cut_short(*arguments, **options):
        answers.append(request(*arguments, **options))
        if len(answers) == requests and fault == "lost answer":
            raise ApiError("the answer broke off")
        if len(answers) == requests:
            os.kill(os.getpid(), fault)
        return answers[-1]

    kube.request = cut_short
    with pytest.raises(ApiError if fault == "lost answer" else KeyboardInterrupt):
        create(kube)
    wait_for(lambda: not objects(cluster, namespace), "the job and its Secrets to go")
