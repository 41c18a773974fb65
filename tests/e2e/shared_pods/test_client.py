"""The client on the real cluster: from a laptop, from a pod, and from the group's own Ray."""

import dataclasses
import json
import subprocess
import sys
import textwrap

import pytest

import kubecollective as kc
from hack import paths
from kubecollective.api import InvalidSpec

EXAMPLES = paths.ROOT / "examples"
#: Runs a script on a laptop that has neither Ray nor torch.
LAPTOP = (
    "import runpy, sys; sys.modules.update(ray=None, torch=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


@pytest.fixture(scope="module")
def laptop(cluster, home, tmp_path_factory):
    """Runs a script with a kubeconfig whose context names the namespace."""
    kubeconfig = tmp_path_factory.mktemp("laptop") / "kubeconfig"
    kubeconfig.write_text(cluster.kubectl("config", "view", "--flatten", "--minify"))
    cluster.kubectl(
        "config", "set-context", "--current", f"--namespace={home}", f"--kubeconfig={kubeconfig}"
    )

    def run(script):
        command = ["env", f"KUBECONFIG={kubeconfig}", sys.executable, "-c", LAPTOP, script]
        return subprocess.check_output(command, text=True, timeout=180).splitlines()

    return run


def head_of(cluster, group):
    query = "-o=jsonpath={.status.coordinator.pod}"
    return cluster.kubectl("get", "cg", group.name, "-n", group.namespace, query)


def test_the_actor_example_counts_on_from_one_client_to_the_next(group, laptop):
    assert laptop(EXAMPLES / "actor/client.py") == ["subtotals: [4, 6]", "total: 10"]
    assert laptop(EXAMPLES / "actor/client.py") == ["subtotals: [8, 12]", "total: 20"]


def test_a_notebooks_class_comes_back_as_the_same_class_through_the_images_own_pickler(group):
    """The quick worker image has no cloudpickle, so its ranks use the copy in Ray."""

    @dataclasses.dataclass
    class Point:
        x: int

    async def shift(ctx, point):
        return Point(point.x + ctx.rank)

    assert group.run(shift, Point(5), timeout=60) == [Point(5), Point(6)]


def test_large_values_and_output_pass_through_the_port_forward(group, capsys):
    def reverse(ctx, data):
        print("got", len(data))
        return data[::-1]

    data = bytes(range(256)) * 50_000
    assert group.run(reverse, data, timeout=120) == [data[::-1]] * 2
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[rank 0] got 12800000", "[rank 1] got 12800000"]


def test_closing_the_port_forward_interrupts_the_call(group):
    def interrupt(rank, line):
        raise KeyboardInterrupt

    other = kc.connect(group.name, group.namespace, output=interrupt)
    with pytest.raises(KeyboardInterrupt):
        other.run(lambda ctx: (print("asleep"), __import__("time").sleep(600)))
    assert other.run(lambda ctx: ctx.rank, timeout=30) == [0, 1]


def test_a_ray_driver_in_the_head_passes_object_references(cluster, group):
    script = """
        import ray, kubecollective as kc
        ray.init(logging_level="ERROR")
        shards = [ray.put(list(range(size))) for size in (10, 100_000)]
        print(kc.connect().run(lambda ctx, shards: sum(ray.get(shards[ctx.rank])), shards))
    """
    where = (head_of(cluster, group), "-n", group.namespace, "-c", "ray-head")
    python = ("env", "PYTHONPATH=/kubecollective", "python")
    output = cluster.kubectl("exec", *where, "--", *python, "-c", textwrap.dedent(script))
    assert output.splitlines()[-1] == "[45, 4999950000]"


def test_a_pod_needs_only_to_read_the_group_and_its_secret(cluster, group):
    inside = f"--namespace={group.namespace}"
    resources = "--resource=collectivegroups.kubecollective.io,secrets"
    cluster.kubectl("create", "serviceaccount", "client", inside)
    cluster.kubectl("create", "role", "client", inside, "--verb=get", resources)
    account = f"--serviceaccount={group.namespace}:client"
    cluster.kubectl("create", "rolebinding", "client", inside, "--role=client", account)
    script = "import kubecollective as kc; print(kc.connect('tally').run(lambda ctx: ctx.rank))"
    container = {
        "name": "client",
        # It has the Kubernetes client, and neither Ray nor torch.
        "image": cluster.images.operator,
        "imagePullPolicy": cluster.pull_policy,
        "command": ["python", "-c", script],
    }
    spec = {"serviceAccountName": "client", "restartPolicy": "Never", "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}
    cluster.kubectl("create", inside, "-f-", input=json.dumps(pod))
    ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.reason}"
    cluster.kubectl("wait", "pod/client", inside, ended, "--timeout=120s")
    assert cluster.kubectl("logs", "client", inside).strip() == "[0, 1]"


def test_mistakes_are_named_at_once(group):
    with pytest.raises(kc.GroupUnavailable, match="there is no CollectiveGroup absent"):
        kc.connect("absent", group.namespace)
    with pytest.raises(kc.GroupUnavailable, match="cannot use the kubeconfig"):
        kc.connect(group.name, group.namespace, context="absent")
    with pytest.raises(kc.Error, match="exists with another spec"):
        kc.create(group.name, {"workers": [{"replicas": 5}]}, group.namespace)
    with pytest.raises(InvalidSpec, match="tolerationSecond"):
        kc.create(
            "typo", {"workers": [{"tolerations": [{"tolerationSecond": 1}]}]}, group.namespace
        )


def test_creating_the_same_group_again_only_connects(cluster, group):
    stored = json.loads(cluster.kubectl("get", "cg", group.name, "-n", group.namespace, "-o=json"))
    with kc.create(group.name, stored["spec"], group.namespace) as again:
        assert again.call("total") == group.call("total")
