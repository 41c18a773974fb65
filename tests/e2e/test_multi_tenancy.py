"""What a group shows to the rest of a shared cluster, and how it gives its pods back."""

import base64
import json

import pytest

import kubecollective as kc
from hack.cluster import chart
from hack.groups import manifest
from hack.waiting import wait_for
from kubecollective_worker.contracts.protocol import PORT
from tests.e2e.inspection import look_inside, reason

SPEC = {"workers": [{}], "head": {"dashboard": True}, "recovery": {"standby": False}}
LABELS = {"ray.io/priority-class-name": "high", "volcano.sh/queue-name": "a", "team": "b"}
ROUTES = ["PUT /v1/desired", "GET /v1/report", "POST /v1/reset", "GET /v1/stacks", "GET /v1/calls"]

CALL_ROUTES = """
import http.client, sys
port, token, *routes = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}"} if token else {}
for route in routes:
    connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
    connection.request(*route.split(), headers=headers)
    print(connection.getresponse().status)
"""
CALL_RAY = """
import grpc, os, sys
methods = {6379: "NodeInfoGcsService/GetAllNodeInfo", 6380: "NodeManagerService/GetSystemConfig"}
for port, method in methods.items():
    host = os.environ["RAY_ADDRESS"].rpartition(":")[0] if port == 6379 else sys.argv[1]
    call = grpc.insecure_channel(f"{host}:{port}").unary_unary(f"/ray.rpc.{method}")
    try:
        call(b"", timeout=20, metadata=[("authorization", "Bearer of-another-group")])
    except grpc.RpcError as error:
        print(error.code().name)
"""


@pytest.fixture(scope="module")
def group(apply_for_module):
    group = apply_for_module("shared", SPEC, labels=LABELS)
    group.wait_ready()
    return group


def tokens(group):
    secrets = json.loads(group.kubectl("get", "secrets", "-o=json"))["items"]
    return {
        secret["metadata"]["labels"]["kubecollective.io/group"]: base64.b64decode(
            secret["data"]["token"]
        ).decode()
        for secret in secrets
    }


def test_every_route_and_ray_port_needs_this_groups_own_token(group, apply_for_module):
    def statuses(port, token, *routes):
        head, command = (
            group.status.coordinator.pod,
            ("python3", "-ISc", CALL_ROUTES, str(port), token),
        )
        return group.exec(head, *command, *routes, container="coordinator").split()

    apply_for_module("other", {"image": "localhost/no-such-image:1", "workers": [{}]})
    wait_for(lambda: "other" in tokens(group), "the other group's token")
    own, other = tokens(group)["shared"], tokens(group)["other"]
    assert statuses(PORT, own, "GET /v1/report") == statuses(8265, own, "GET /api/jobs/") == ["200"]
    for token in ("", other):
        assert statuses(PORT, token, *ROUTES) == ["401"] * len(ROUTES)
        assert statuses(8265, token, "GET /api/jobs/")[0] in ("401", "403")
    (worker,) = group.pods("worker")
    answers = group.exec(
        worker["metadata"]["name"], "python3", "-c", CALL_RAY, worker["status"]["podIP"]
    )
    assert answers.split() == ["UNAUTHENTICATED"] * 2


def test_the_token_is_in_no_object_log_or_command_line(cluster, group):
    head, worker = group.status.coordinator.pod, group.status.workers[0].pods[0].name
    operator = ("-n", chart.NAMESPACE, "-l", "app.kubernetes.io/name=kubecollective", "--tail=-1")
    places = [
        group.kubectl("get", "cg,events,pods,rayclusters,networkpolicies", "-o=json"),
        cluster.kubectl("logs", *operator),
        *(group.kubectl("logs", pod, "--all-containers") for pod in (head, worker)),
        str(look_inside(group, head, "coordinator")),
        str(look_inside(group, worker)),
    ]
    assert all(places)
    assert not any(tokens(group)["shared"] in place for place in places)


def test_the_network_policy_covers_all_its_pods_and_opens_only_ports_with_a_token(group):
    policies = group.kubectl("get", "netpol", "-l", "kubecollective.io/group=shared", "-o=json")
    (policy,) = (item["spec"] for item in json.loads(policies)["items"])
    wanted = policy["podSelector"]["matchLabels"].items()
    assert [wanted <= pod["metadata"]["labels"].items() for pod in group.pods()] == [True, True]
    inside, outside = policy["ingress"]
    assert inside == {"from": [{"podSelector": policy["podSelector"]}]}
    assert [port["port"] for port in outside["ports"]] == [PORT, 8265]


def test_only_the_labels_of_queues_and_schedulers_reach_the_ray_cluster(group):
    labels = json.loads(group.kubectl("get", "raycluster/shared", "-o=jsonpath={.metadata.labels}"))
    assert [key for key in LABELS if key in labels] == [key for key in LABELS if key != "team"]


@pytest.mark.slow
def test_an_idle_group_frees_its_pods_and_a_call_brings_it_back(group):
    with kc.connect(group.name, group.namespace) as client:
        busy = client.submit(lambda ctx: __import__("time").sleep(7), timeout=60)
        group.apply(SPEC | {"idleSuspendSeconds": 4}, labels=LABELS)
        assert busy.result() == [None]
        status = group.wait(lambda s: s.phase == "Suspended", "the suspension")
        assert (reason(status, "Suspended"), group.pods()) == ("Idle", [])
        with pytest.raises(kc.GroupReformed):
            client.run(lambda ctx: None, timeout=120)
        assert client.run(lambda ctx: ctx.epoch, timeout=120) == [status.epoch + 1]
    applied = manifest(group.name, SPEC | {"idleSuspendSeconds": 4}, labels=LABELS)
    assert group.kubectl("diff", "-f=-", input=applied) == ""


def test_a_suspended_group_stays_so_until_it_is_resumed(group):
    group.apply(SPEC | {"suspend": True})
    status = group.wait(lambda s: s.phase == "Suspended", "the suspension")
    assert (reason(status, "Suspended"), group.pods()) == ("Requested", [])
    with pytest.raises(kc.GroupUnavailable, match="suspended"):
        kc.connect(group.name, group.namespace)
    group.apply(SPEC)
    resumed = group.wait_ready(after_epoch=status.epoch)
    assert (resumed.restarts, resumed.last_failure) == (0, None)


def test_the_clients_delete_returns_when_the_pods_are_gone(group):
    client = kc.connect(group.name, group.namespace)
    client.delete()
    assert group.pods() == []
    with pytest.raises(kc.GroupUnavailable, match="there is no CollectiveGroup"):
        client.run(lambda ctx: None)
