"""Metrics and logs from the real operator, and the alert rules under the real promtool."""

import json
import re

import pytest
import yaml

from hack import paths
from hack.cluster import chart
from hack.commands import run
from hack.errors import CommandError
from hack.release import dashboard
from hack.simulation import downloads
from hack.waiting import wait_for
from kubecollective_operator.telemetry import metrics
from tests.operations.steps import SMALL, form

EVERYTHING = {"serviceMonitor": True, "alerts": True, "dashboard": True}
MONITORED = {"monitoring": EVERYTHING | {"labels": {"team": "ml"}}}
OURS = {"namespace": "ops", "job": "kubecollective"}


def render(simulation, values):
    template = ("template", chart.RELEASE, str(chart.FOLDER), "--namespace=ops", "--values=-")
    text = simulation.cluster.helm(*template, input=json.dumps(values))
    return {each["kind"]: each for each in yaml.load_all(text, yaml.CSafeLoader) if each}


@pytest.fixture(scope="module")
def rendered(simulation):
    return render(simulation, MONITORED)


def test_metrics_and_logs_follow_groups_through_their_lives(simulation, namespace, start, rendered):
    operator = start()
    form(simulation, namespace, "steady", "shaky", "doomed")
    simulation.cluster.kubectl("create", "quota", "full", "--hard=secrets=0", "-n", namespace)
    simulation.create(namespace, SMALL | {"timeouts": {"provisioningSeconds": 1}}, "stuck")
    simulation.with_coordinator(namespace, "doomed", lambda it: it.fail("RankDied", fatal=True))
    simulation.with_coordinator(namespace, "shaky", lambda it: it.fail("OOMKilled"))
    wait_for(lambda: operator.metric("groups", phase="Recovering") == 1, "the recovery to count")
    simulation.with_coordinator(namespace, "shaky", lambda it: it.form())

    wanted = {"Ready": 2, "Failed": 1, "Pending": 1, "Recovering": 0}
    wait_for(lambda: {p: operator.metric("groups", phase=p) for p in wanted} == wanted, str(wanted))
    wait_for(lambda: operator.metric("groups_stalled") == 1, "the stalled group to count")
    assert operator.metric("time_to_ready_seconds_count") == 3
    assert operator.metric("recovery_seconds_count", reason="OOMKilled") == 1
    assert operator.metric("recovery_seconds_count") == 1
    assert 'recovery_seconds_count{reason="NodeLost"} 0.0' in operator.get("/metrics")[1]
    assert 0.4 <= operator.metric("recovery_seconds_sum") < 60  # its four steps take 0.4 s

    page = operator.get("/metrics")[1]
    run(downloads.promtool(), "check", "metrics", input=page)
    queries = json.dumps([rendered["PrometheusRule"], rendered["ConfigMap"]])
    used = set(re.findall(r"(?:kubecollective|process)_\w+", queries))
    # A group's gauges have no sample until it trains.
    assert used and used <= set(re.findall(r"(?m)^(?:# TYPE (?=\w+ gauge))?(\w+)", page))

    (line,) = (line for line in operator.log() if line["message"].startswith("OOMKilled"))
    assert (line["namespace"], line["group"], line["level"]) == (namespace, "shaky", "INFO")


def test_each_documented_reason_for_a_recovery_starts_at_zero():
    """Prometheus sees no increase in a series that first appears at 1."""
    page = (paths.ROOT / "docs/troubleshooting.md").read_text()
    section = page.partition("## A rank, pod or node failed")[2].partition("\n## ")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|([^|]*)", section)))
    never_in_last_failure = {"CoordinatorUnreachable", "UnknownStep"}
    missing = {*documented} - never_in_last_failure - {*metrics.KNOWN_REASONS}
    assert "RankDied" in documented
    assert not missing, "Add them to KNOWN_REASONS in the operator's telemetry/metrics.py."


def test_the_dashboard_has_the_sidecars_label_unless_you_give_another_value(simulation, rendered):
    labels = rendered["ConfigMap"]["metadata"]["labels"]
    assert (labels["grafana_dashboard"], labels["team"]) == ("1", "ml")
    assert json.loads(rendered["ConfigMap"]["data"]["kubecollective.json"]) == json.loads(
        dashboard.render()
    )
    alone = {"monitoring": {"dashboard": True, "labels": {"grafana_dashboard": "ml"}}}
    assert render(simulation, alone)["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "ml"
    assert "ConfigMap" not in render(simulation, {})


def test_the_service_monitor_leads_to_the_operators_port(rendered):
    monitor, service = rendered["ServiceMonitor"], rendered["Service"]
    pod = rendered["Deployment"]["spec"]["template"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    (endpoint,), (port,) = monitor["spec"]["endpoints"], service["spec"]["ports"]
    assert endpoint["port"] == port["name"]
    assert {"name": port["targetPort"], "containerPort": 8080} in pod["spec"]["containers"][0][
        "ports"
    ]
    for kind in ("ServiceMonitor", "PrometheusRule"):
        assert rendered[kind]["metadata"]["labels"]["team"] == "ml"


def test_the_prometheus_operators_crds_take_them(simulation, integrations, rendered):
    for kind in ("ServiceMonitor", "PrometheusRule"):
        integrations(rendered[kind])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"monitoring": {"alerts": True}}, "needs monitoring.serviceMonitor"),
        ({"clusterRoles": False}, "needs a watchNamespace"),
    ],
)
def test_values_that_cannot_work_together_are_refused(simulation, values, message):
    with pytest.raises(CommandError, match=message):
        render(simulation, values)


#: Each series, when all is well.
HEALTHY = {
    "leader": "1+0x40",
    "reconcile_errors_total": "0 1+0x39",
    "queue_depth": "900 900 0+0x38",
    "groups_stalled": "1 1 0+0x38",
    "recovery_seconds_count": "0 1 2+0x38",
}
PROBLEMS = [
    (None, {}),
    ("KubecollectiveNoLeader", {"leader": "0+0x40"}),
    ("KubecollectiveNoLeader", {"leader": "1 1 stale"}),
    ("KubecollectiveReconcileErrors", {"reconcile_errors_total": "0+2x40"}),
    ("KubecollectiveFallingBehind", {"queue_depth": "500+0x40"}),
    ("KubecollectiveGroupsStalled", {"groups_stalled": "1+0x40"}),
    ("KubecollectiveFrequentRecoveries", {"recovery_seconds_count": "0+1x40"}),
]


def test_each_alert_fires_for_its_own_problem_and_for_no_other(rendered, tmp_path):
    rules = rendered["PrometheusRule"]["spec"]
    alerts = {rule["alert"]: rule for rule in rules["groups"][0]["rules"]}
    assert set(alerts) == {alert for alert, _ in PROBLEMS if alert}
    labels = ",".join(f'{key}="{value}"' for key, value in OURS.items())

    def case(firing, series):
        def expected(name):
            rule = alerts[name]
            found = {"exp_labels": OURS | rule["labels"], "exp_annotations": rule["annotations"]}
            return [found] if name == firing else []

        return {
            "interval": "1m",
            "input_series": [
                {"series": f"kubecollective_{name}{{{labels}}}", "values": values}
                for name, values in (HEALTHY | series).items()
            ],
            "alert_rule_test": [
                {"eval_time": "30m", "alertname": name, "exp_alerts": expected(name)}
                for name in alerts
            ],
        }

    tests = {"rule_files": ["rules.json"], "tests": [case(*problem) for problem in PROBLEMS]}
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    (tmp_path / "tests.json").write_text(json.dumps(tests))
    run(downloads.promtool(), "check", "rules", "rules.json", cwd=tmp_path)
    assert "SUCCESS" in run(downloads.promtool(), "test", "rules", "tests.json", cwd=tmp_path)
