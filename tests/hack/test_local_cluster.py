"""A cluster of these tests' own, beside any that is already up: two must not collide."""

import json
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from hack import tools
from hack.cluster import LocalCluster, cgroups, quick_images
from hack.cluster.local import prepare_host
from hack.cluster.sandbox import KUBELET_SETTINGS
from hack.commands import run
from hack.errors import SetupError
from hack.once import digest
from hack.waiting import wait_for

SETTINGS = [
    *KUBELET_SETTINGS,
    "net/ipv4/conf/all/route_localnet",
    "net/ipv4/ip_forward",
    "net/netfilter/nf_conntrack_buckets",
    "net/netfilter/nf_conntrack_max",
]
FOLDERS = [
    "/etc/cni",
    "/opt/containerd",
    "/run/containerd",
    "/run/netns",
    "/usr/libexec/kubernetes",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/kubelet",
    "/var/log/containers",
    "/var/log/pods",
]


def host_state():
    def output(*argv):
        lines = run(*argv, env={"PATH": tools.SYSTEM_PATH}).splitlines()
        return [line for line in lines if not line.startswith("#")]

    settings = [Path("/proc/sys", name) for name in SETTINGS]
    return {
        "settings": {path: path.read_text() for path in settings if path.exists()},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "links": socket.if_nameindex(),
        "routes": output("ip", "route"),
        "firewall": output("iptables", "--table=nat", "-S") + output("iptables", "-S"),
        "hostname": socket.gethostname(),
        "resolver": Path("/etc/resolv.conf").read_text(),
        "folders": [folder for folder in FOLDERS if Path(folder).exists()],
        "cgroups": [
            *Path("/sys/fs/cgroup").glob("*/kubepods"),
            *Path("/sys/fs/cgroup").glob("kube*s"),
        ],
    }


@pytest.fixture(scope="module")
def host_before(root_on_linux):
    prepare_host()
    return host_state()


@pytest.fixture(scope="module")
def own(host_before, tmp_path_factory):
    cluster = LocalCluster.at(tmp_path_factory.mktemp("cluster"))
    cluster.start(2, quick_images.archives(), quick_images.mounts())
    try:
        images = cluster.images
        serve(cluster, "operator", images.operator, "node1")
        serve(cluster, "without-ray", images.without_ray, "node1")
        serve(cluster, "worker", images.worker_retagged, "node2")
        serve(cluster, "without-torch", images.without_torch, "node2")
        cluster.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=120s")
        paths = [("operator", "worker"), ("operator", "without-ray"), ("worker", "operator")]
        wait_for(lambda: all(reaches(cluster, *path) for path in paths), "the Services")
        yield cluster
    finally:
        cluster.stop()


def serve(cluster, name, image, node):
    placed = f"--overrides={json.dumps({'spec': {'nodeName': node}})}"
    server = ("python", "-m", "http.server", "8000")
    cluster.kubectl(
        "run", name, f"--image={image}", placed, "--expose", "--port=8000", "--", *server
    )


def python_in(cluster, pod, script):
    return cluster.kubectl("exec", pod, "--", "python", "-c", script, check=False).strip()


def connect(cluster, pod, service, port=8000, timeout=1):
    script = (
        f"import socket; socket.create_connection(({service!r}, {port}), {timeout}); print('ok')"
    )
    return python_in(cluster, pod, script)


def reaches(cluster, pod, service, port=8000):
    return connect(cluster, pod, service, port, timeout=10) == "ok"


@pytest.mark.parametrize(
    ("pod", "packages"),
    [
        ("operator", "kopf kubecollective kubecollective_worker"),
        ("worker", "ray torch"),
        ("without-torch", "ray"),
        ("without-ray", ""),
    ],
)
def test_each_quick_image_has_what_its_real_image_has(own, pod, packages):
    script = """
import importlib.util, os
asked = "kopf kubecollective kubecollective_worker pykube ray torch".split()
print(os.getuid(), *filter(importlib.util.find_spec, asked))
"""
    assert python_in(own, pod, script) == f"1000 {packages}".strip()


def test_the_packages_of_the_hosts_own_python_do_not_show(own):
    script = "import sys; print([path for path in sys.path if path.endswith('-packages')])"
    assert re.fullmatch(r"\['/opt/venv/[^']*'\]", python_in(own, "worker", script))


def test_what_the_host_lends_is_read_only(own):
    lent = list(quick_images.mounts())
    script = f"import os; print(all(os.statvfs(p).f_flag & os.ST_RDONLY for p in {lent}))"
    assert python_in(own, "worker", script) == "True"


def test_port_forward_and_logs_work_from_the_host(own):
    command = [tools.clients() / "kubectl", "port-forward", "pod/worker", ":8000"]
    with subprocess.Popen(
        command, env=own.environment, stdout=subprocess.PIPE, text=True
    ) as kubectl:
        try:
            address = kubectl.stdout.readline().split()[2]
            with urllib.request.urlopen(f"http://{address}/?from-the-host", timeout=10) as reply:
                assert reply.status == 200
        finally:
            kubectl.terminate()
    wait_for(lambda: "from-the-host" in own.kubectl("logs", "worker"), "the request in the log")


def test_no_node_has_a_route_beyond_the_cluster(own):
    for node, other in (("node1", 2), ("node2", 1)):
        routes = {route["dst"] for route in json.loads(own.on_node(node, "ip", "-json", "route"))}
        networks = {route for route in routes if not route.startswith(f"10.244.{node[-1]}.")}
        assert networks == {"10.96.0.0/16", "10.200.0.0/24", f"10.244.{other}.0/24"}


def test_advertised_gpus_attract_a_pod_and_are_taken_back(own):
    before = own.kubectl("get", "nodes", "-o=jsonpath={..allocatable} {..labels}")
    container = {
        "name": "c",
        "image": own.images.worker,
        "resources": {"limits": {"nvidia.com/gpu": 2}},
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "gpu"},
        "spec": {
            "containers": [container],
            "nodeSelector": {"nvidia.com/gpu.product": "Test-GPU"},
            "restartPolicy": "Never",
        },
    }
    with own.advertise_gpus("node2", 2, "Test-GPU"):
        own.kubectl("create", "-f", "-", input=json.dumps(pod))
        own.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/gpu", "--timeout=60s")
        assert own.kubectl("get", "pod/gpu", "-o=jsonpath={.spec.nodeName}") == "node2"
    assert own.kubectl("get", "nodes", "-o=jsonpath={..allocatable} {..labels}") == before


def test_a_partition_is_silent_both_ways_and_spares_the_api_and_each_nodes_own_pods(own):
    with own.partition("node1", "node2"):
        assert "timed out" in connect(own, "operator", "worker")
        assert "timed out" in connect(own, "worker", "operator")
        assert reaches(own, "operator", "without-ray")
        assert reaches(own, "worker", "kubernetes", 443)
    assert reaches(own, "operator", "worker")


def test_a_power_cut_is_silent_and_the_nodes_pods_restart_afterwards(own):
    own.power_off("node2")
    assert "timed out" in connect(own, "operator", "worker")
    with pytest.raises(SetupError, match="node2 is not running"):
        own.on_node("node2", "true")

    # As for a node that lost its power before its first heartbeat.
    own.kubectl("delete", "lease/node2", "--namespace=kube-node-lease", "--ignore-not-found")
    own.power_on("node2")
    restarts = ("get", "pod/worker", "-o=jsonpath={..restartCount}")
    wait_for(lambda: own.kubectl(*restarts) == "1", "the pod to restart")
    wait_for(lambda: reaches(own, "operator", "worker"), "the pod to answer")


def test_an_unknown_node_is_refused(own):
    with pytest.raises(ValueError, match="The nodes are node1, node2"):
        own.power_off("hub")


def test_the_host_is_unchanged_while_the_cluster_runs_and_after_it_stops(own, host_before):
    """This one stays last, as it stops the cluster."""
    name = f"kubecollective-{digest(str(own.state.folder))}"
    subtree = [parent.child(name).folder for parent in cgroups.own_parents()]
    processes = [pid for f in subtree[0].rglob("cgroup.procs") for pid in f.read_text().split()]
    assert len(processes) > 10
    assert host_state() == host_before

    own.stop()
    assert host_state() == host_before
    assert not any(folder.exists() for folder in subtree)  # which the kernel allows only when empty
    assert not own.kubeconfig.exists()
