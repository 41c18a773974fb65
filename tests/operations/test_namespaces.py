"""What the operator reads in a group's namespace, with the chart's rights, and what it makes."""

import json

from hack.cluster import chart
from hack.waiting import wait_for
from tests.operations.steps import SMALL, form


def test_a_quota_gives_the_head_limits_and_the_charts_pull_secret_joins_the_service_accounts(
    simulation, namespace, start
):
    def kubectl(*arguments):
        return simulation.cluster.kubectl(*arguments, "-n", namespace)

    def cluster():
        return kubectl("get", "raycluster", "-o=jsonpath={.items[*].spec.headGroupSpec.template}")

    kubectl("create", "quota", "team", "--hard=limits.memory=1Ti")
    kubectl("create", "serviceaccount", "trainer")
    kubectl("patch", "serviceaccount", "trainer", "-p", '{"imagePullSecrets": [{"name": "own"}]}')
    simulation.install(chart.RELEASE, chart.NAMESPACE, {"imagePullSecrets": [{"name": "chart"}]})
    try:
        start()
        head = {"template": {"spec": {"serviceAccountName": "trainer"}}}
        simulation.create(namespace, SMALL | {"head": head}, "private")
        pod = json.loads(wait_for(cluster, "the RayCluster"))["spec"]
    finally:
        simulation.install(chart.RELEASE, chart.NAMESPACE, {})
    assert pod["imagePullSecrets"] == [{"name": "own"}, {"name": "chart"}]
    assert [c["resources"]["limits"] for c in pod["containers"]] == [{"memory": "2048Mi"}] * 2


def test_the_network_policy_opens_rays_ports_only_while_a_pod_is_on_its_nodes_network(
    simulation, namespace, start
):
    def kubectl(*arguments):
        return simulation.cluster.kubectl(*arguments, "-n", namespace)

    def ingress():
        return json.loads(kubectl("get", "networkpolicy", "-o=jsonpath={.items[0].spec.ingress}"))

    def opens_gcs(rules):
        return any(port["port"] == 6379 for rule in rules for port in rule.get("ports", ()))

    def set_host_network(on):
        spec = {"workers": [{"template": {"spec": {"hostNetwork": on}}}]}
        kubectl("patch", "cg", "rdma", "--type=merge", "-p", json.dumps({"spec": spec}))

    start()
    form(simulation, namespace, "rdma")
    closed = ingress()
    assert not opens_gcs(closed)
    set_host_network(True)
    wait_for(lambda: opens_gcs(ingress()), "the policy to open")
    set_host_network(False)
    wait_for(lambda: ingress() == closed, "the policy to close")
