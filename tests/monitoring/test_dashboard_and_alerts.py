"""`make test-monitoring`: a real Prometheus scrapes the operator while a real group runs.

The tests run in order. The last ones read the history that the faults before them have left.
"""

import json
import os
import re
import signal
import time
from datetime import datetime

import pytest

import kubecollective as kc
from hack.cluster import chart
from hack.groups import applied
from hack.simulation import downloads
from hack.waiting import wait_for
from tests.monitoring import faults
from tests.monitoring.prometheus import SPEED_UP, running

FAULTS = [
    ("KubecollectiveNoLeader", faults.no_operator),
    ("KubecollectiveNoLeader", faults.no_right_to_the_lease),
    ("KubecollectiveReconcileErrors", faults.webhook_that_fails),
    ("KubecollectiveFallingBehind", faults.webhook_that_hangs),
    ("KubecollectiveGroupsStalled", faults.full_quota),
]
RECOVERIES = "KubecollectiveFrequentRecoveries"


@pytest.fixture(scope="module")
def installed(local_cluster):
    """The objects that the chart makes for monitoring, as the API server has them, by kind."""
    cluster, here = local_cluster, f"--namespace={chart.NAMESPACE}"
    crds = [f"--filename={p}" for p in downloads.integration_crds() if "monitoring" in p.name]
    cluster.kubectl("apply", "--server-side", *crds)
    cluster.kubectl("wait", "--for=condition=Established", *crds)

    def monitor(on):
        values = dict.fromkeys(("serviceMonitor", "alerts", "dashboard"), on)
        upgrade = ("upgrade", chart.RELEASE, str(chart.FOLDER), here, "--force-conflicts")
        setting = f"--set-json=monitoring={json.dumps(values)}"
        cluster.helm(*upgrade, "--reset-then-reuse-values", setting)

    monitor(True)
    ours = f"--selector=app.kubernetes.io/instance={chart.RELEASE}"
    listed = cluster.kubectl("get", "servicemonitors,prometheusrules,cm", ours, here, "-o=json")
    yield {each["kind"]: each for each in json.loads(listed)["items"]}
    monitor(False)
    cluster.kubectl("delete", *crds)


@pytest.fixture(scope="module")
def prometheus(local_cluster, installed):
    with running(local_cluster, installed["ServiceMonitor"], installed["PrometheusRule"]) as server:
        server.wait_until_quiet()
        server.started = time.time()
        yield server


@pytest.fixture(scope="module")
def group(cluster, prometheus):
    spec = {"workers": [{"ranksPerPod": 2}], "recovery": {"maxRestarts": 20}}
    steps = "import time, kubecollective as kc\nwhile True: time.sleep(0.5); kc.step()"
    job = {"workers": [{"command": ["python", "-c", steps]}]}
    with cluster.namespace() as namespace, applied(cluster, namespace, "watched", spec) as group:
        with applied(cluster, namespace, "training", job) as training:
            training.wait(lambda status: status.progress, "its first steps", timeout=300)
            step_time = "kubecollective_group_step_seconds"
            seconds = wait_for(lambda: prometheus.value(step_time), "its step time", interval=1)
            assert 0.5 <= seconds < 5
        group.wait_ready(timeout=300)
        yield group


@pytest.fixture(scope="module")
def dashboard(installed):
    (text,) = installed["ConfigMap"]["data"].values()
    return json.loads(text)


@pytest.fixture(scope="module")
def panels(dashboard, prometheus):
    """Each panel's queries, by its title. The variables are filled in as Grafana would."""
    values = {"__rate_interval": "20s"}

    def filled(text):
        return re.sub(r"\$(\w+)", lambda name: values[name[1]], text)

    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            choices = prometheus.get(f"label/{label}/values", **{"match[]": filled(series)})
            (values[variable["name"]],) = choices
    return {
        panel["title"]: [target | {"expr": filled(target["expr"])} for target in panel["targets"]]
        for panel in dashboard["panels"]
    }


def shown(prometheus, target):
    """The latest value of each line that a query draws, by its legend."""
    query, legend = target["expr"], target["legendFormat"]
    found = (
        prometheus.now(query) if target["instant"] else prometheus.since(prometheus.started, query)
    )
    return {
        re.sub(r"\{\{(\w+)\}\}", lambda name, labels=labels: labels[name[1]], legend): value
        for labels, value in found
    }


def without_data(prometheus, panels):
    return [title for title in panels if not all(shown(prometheus, t) for t in panels[title])]


def kill_a_rank(group, prometheus):
    """Return once Prometheus has seen the recovery."""
    counted = 'sum(kubecollective_recovery_seconds_count{reason="RankDied"})'
    epoch, before = group.wait_ready().epoch, prometheus.value(counted) or 0
    with kc.connect(group.name, group.namespace) as client, pytest.raises(kc.GroupReformed):
        client.run(lambda ctx: ctx.rank and os.kill(os.getpid(), signal.SIGKILL), timeout=120)
    group.wait_ready(after_epoch=epoch)
    wait_for(lambda: prometheus.value(counted) == before + 1, "the recovery to count", interval=1)


def test_prometheus_finds_both_replicas_through_the_service_monitor(cluster, prometheus):
    names = ("get", "pods", f"--namespace={chart.NAMESPACE}", "-o=jsonpath={..metadata.name}")
    found = {(at["namespace"], at["job"], at["pod"], up) for at, up in prometheus.now("up")}
    pods = cluster.kubectl(*names).split()
    assert found == {(chart.NAMESPACE, chart.RELEASE, pod, 1) for pod in pods}


def test_the_numbers_show_a_healthy_group_and_no_alert_fires(prometheus, panels, group):
    wanted = {
        "Ready": 1,
        "Recovering": 0,
        "Failed": 0,
        "Stalled": 0,
        "Leaders": 1,
        "Replicas up": 2,
    }
    numbers = [target for targets in panels.values() for target in targets if target["instant"]]
    wait_for(lambda: shown(prometheus, *panels["Ready"]) == {"Ready": 1}, "the group to count")
    assert dict(item for t in numbers for item in shown(prometheus, t).items()) == wanted

    longest_wait = 15 * 60 / SPEED_UP
    watched = "min(time() - min_over_time(timestamp(up)[1h:1s]))"
    wait_for(lambda: prometheus.value(watched) > 1.5 * longest_wait, "enough history", interval=2)
    assert prometheus.fired_since(prometheus.started) == set()


def test_the_first_recovery_for_a_reason_is_shown(prometheus, panels, group):
    kill_a_rank(group, prometheus)

    def drawn():
        return shown(prometheus, *panels["Recoveries by reason"])

    assert wait_for(drawn, "the recovery on the dashboard", 20, interval=1) == {"RankDied": 1}
    assert without_data(prometheus, panels) == ["Firing alerts"]


def test_every_alert_has_a_fault_here(installed):
    (rules,) = installed["PrometheusRule"]["spec"]["groups"]
    assert {rule["alert"] for rule in rules["rules"]} == {RECOVERIES, *dict(FAULTS)}


@pytest.mark.parametrize(("alert", "fault"), FAULTS)
def test_a_fault_fires_its_own_alert_and_no_other_until_it_is_over(
    cluster, prometheus, group, alert, fault
):
    prometheus.wait_until_quiet()
    start = time.time()
    with fault(cluster):
        wait_for(lambda: alert in prometheus.alerts("firing"), alert, 180, interval=2)
    prometheus.wait_until_quiet()
    assert prometheus.fired_since(start) == {alert}


def test_the_eleventh_recovery_fires_an_alert_and_the_tenth_does_not(prometheus, group):
    start = time.time()
    for _ in range(10 - group.status.restarts):
        kill_a_rank(group, prometheus)
    tenth = time.time()

    def evaluated():
        (rules,) = prometheus.get("rules")["groups"]
        return datetime.fromisoformat(rules["lastEvaluation"]).timestamp() > tenth + 2

    wait_for(evaluated, "the rules to see the tenth recovery", interval=1)
    assert prometheus.fired_since(start) == set()
    kill_a_rank(group, prometheus)
    wait_for(lambda: prometheus.alerts("firing") == {RECOVERIES}, RECOVERIES, 20, interval=1)


def test_every_query_of_the_dashboard_returns_data(prometheus, panels):
    assert without_data(prometheus, panels) == []
    assert set(shown(prometheus, *panels["Firing alerts"])) == {RECOVERIES, *dict(FAULTS)}
    assert shown(prometheus, *panels["Recoveries by reason"]) == {"RankDied": 11}


def test_a_misspelt_metric_in_any_query_would_be_caught(prometheus, panels):
    misspelt = {
        f"{title}: {target['refId']}, {name[0]}": [
            target | {"expr": f"{target['expr'][: name.end()]}x{target['expr'][name.end() :]}"}
        ]
        for title, targets in panels.items()
        for target in targets
        for name in re.finditer(r"\w+(?=\{)", target["expr"])
    }
    assert len(misspelt) >= sum(map(len, panels.values()))
    assert without_data(prometheus, misspelt) == list(misspelt)
