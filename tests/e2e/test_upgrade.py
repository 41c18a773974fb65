"""`helm upgrade` of the real release, under a real group. tests/operations changes the images."""

import kubecollective as kc
from hack.cluster import chart
from hack.waiting import wait_for

HERE = f"--namespace={chart.NAMESPACE}"


def test_an_upgrade_replaces_the_operator_and_restarts_no_group(cluster, apply):
    def leader():
        holder = "-o=jsonpath={.spec.holderIdentity}"
        return cluster.kubectl("get", "lease", chart.RELEASE, HERE, holder)

    applied = apply("steady", {"workers": [{"replicas": 1}], "recovery": {"standby": False}})
    epoch = applied.wait_ready().epoch
    pods, seen = {pod["metadata"]["uid"] for pod in applied.pods()}, len(applied.history)
    group = kc.connect("steady", namespace=applied.namespace)
    group.run(lambda ctx: ctx.state.update(kept=True))

    old = cluster.kubectl("get", "pods", HERE, "-o=jsonpath={.items[*].metadata.name}").split()
    cluster.helm(
        *("upgrade", chart.RELEASE, str(chart.FOLDER), HERE, "--reset-then-reuse-values"),
        *("--wait", "--force-conflicts", f"--set=podAnnotations.upgraded-by={applied.namespace}"),
    )
    wait_for(lambda: leader() not in ("", *old), "a new leader")
    applied.patch({"recovery": {"maxRestarts": 7}})  # for the new leader to answer

    assert applied.wait_ready().epoch == epoch
    assert group.run(lambda ctx: ctx.state["kept"]) == [True]
    assert {pod["metadata"]["uid"] for pod in applied.pods()} == pods
    assert {each.group.status.phase for each in applied.history[seen:]} == {"Ready"}
