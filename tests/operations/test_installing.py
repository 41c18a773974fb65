"""Upgrading, uninstalling and the one-namespace mode, as docs/install.md describes them."""

from hack.cluster import chart
from hack.waiting import wait_for
from tests.operations.scenes import (
    SMALL,
    form,
    pod_uids,
    wait_for_ready_event,
    wait_for_takeover,
    writes,
)

CRD = "crd/collectivegroups.kubecollective.io"


def test_an_upgrade_to_new_images_touches_no_group_and_only_new_groups_take_them(
    world, namespace, start
):
    old = start()
    form(world, namespace, "running")
    wait_for_ready_event(world, namespace)
    before, pods = writes(world), pod_uids(world, namespace)

    newer = {"image": {"tag": "0.2.0"}, "workerImage": "localhost/worker:0.2.0"}
    world.install(chart.RELEASE, chart.NAMESPACE, newer)
    new = start()
    old.stop()
    wait_for_takeover(new)
    assert (writes(world), pod_uids(world, namespace)) == (before, pods)

    form(world, namespace, "later")
    for name, version in (("running", "0.1.0"), ("later", "0.2.0")):
        query = ("get", "raycluster", name, "-n", namespace, "-o=jsonpath={..image}")
        assert all(version in image for image in world.cluster.kubectl(*query).split(" "))


def test_the_owner_of_one_namespace_can_run_an_operator_with_no_right_outside_it(world, namespace):
    kubectl = world.cluster.kubectl
    kubectl(
        *("create", "rolebinding", "owner", "--clusterrole=cluster-admin", "--user=owner"),
        f"--namespace={namespace}",
    )
    values = {"watchNamespace": namespace, "clusterRoles": False, "crd": {"install": False}}
    world.install("team", namespace, values, "--kube-as-user=owner")
    other = world.namespace(f"{namespace}-other")
    world.create(other, SMALL, "theirs")

    with world.operator("team-kubecollective", namespace) as operator:
        operator.wait_until_ready()
        form(world, namespace, "ours", spec=SMALL | {"topologyKeys": ["zone"]})
        kubectl("delete", "collectivegroup", "ours", "-n", namespace, "--timeout=60s")
        assert not operator.metric("reconcile_errors_total")
        assert {line["level"] for line in operator.log()} == {"INFO"}
    assert len(world.history[other, "theirs"]) == 1


def test_a_namespace_that_no_operator_serves_is_freed_by_the_documented_cure(
    world, namespace, start
):
    kubectl, operator = world.cluster.kubectl, start()
    form(world, namespace, "left")
    operator.stop()
    kubectl("delete", "namespace", namespace, "--wait=false")
    blocked = "--for=condition=NamespaceFinalizersRemaining"
    kubectl("wait", blocked, "namespace", namespace, "--timeout=60s")

    cure = ("--type", "merge", "--patch", '{"metadata":{"finalizers":null}}')
    kubectl("patch", "collectivegroup", "left", "--namespace", namespace, *cure)
    kubectl("wait", "--for=delete", "namespace", namespace, "--timeout=90s")


def test_uninstalling_in_order_leaves_nothing_and_a_crd_that_comes_late_is_watched(
    world, namespace, start
):
    kubectl, everything = world.cluster.kubectl, "rayclusters,secrets,networkpolicies,pods"
    operator = start(watch_namespace="")
    form(world, namespace, "last")
    kubectl("delete", "collectivegroups", "--all", "--all-namespaces", "--timeout=90s")
    operator.stop()
    world.cluster.helm("uninstall", chart.RELEASE, "--namespace", chart.NAMESPACE)
    kubectl("delete", CRD)
    kubectl("delete", "secret/kubecollective-key", "lease/kubecollective", "-n", chart.NAMESPACE)
    for where in (namespace, chart.NAMESPACE):
        listing = ("get", f"{everything},leases,roles,deployments", "-n", where, "-o=name")
        wait_for(lambda listing=listing: not kubectl(*listing), f"{where} to be empty")
    assert "kubecollective" not in kubectl("get", "clusterroles,clusterrolebindings", "-o=name")

    world.install(chart.RELEASE, chart.NAMESPACE, {"crd": {"install": False}})
    with world.operator(watch_namespace=namespace) as operator:
        verdict = (503, "the CRD is not installed")
        wait_for(lambda: operator.get("/readyz") == verdict, "the readiness probe to say why")
        assert operator.get("/healthz") == (200, "ok")
        world.install(chart.RELEASE, chart.NAMESPACE, {})
        operator.wait_until_ready()
        form(world, namespace, "first")
