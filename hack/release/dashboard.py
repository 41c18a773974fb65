"""Write the Grafana dashboard, which the chart and each release hold as JSON."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hack.generated import write_or_check
from hack.paths import ROOT

Json = dict[str, Any]

COMMAND = "python -m hack.release.dashboard"
FILE = ROOT / "charts/kubecollective/dashboards/kubecollective.json"

_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
#: One installation of the operator, by the labels that the chart's ServiceMonitor gives.
_OURS = 'namespace="$namespace", job="$job"'
_COLUMNS = 24


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    #: Each query, by its legend.
    queries: dict[str, str]
    kind: str = "timeseries"
    unit: str = "short"
    #: For a number: its colour, and then each other colour by the value from which it holds.
    colours: tuple[str, dict[int, str]] = field(default_factory=lambda: ("text", {}))
    when_empty: str = "No data"


def _series(name: str, matcher: str = "") -> str:
    return f"kubecollective_{name}{{{_OURS}{matcher and ', '}{matcher}}}"


def _rate(name: str, by: str) -> str:
    return f"sum by ({by}) (rate({_series(name)}[$__rate_interval]))"


def _quantiles(name: str, window: str) -> dict[str, str]:
    buckets = f"sum by (le) (rate({_series(f'{name}_bucket')}[{window}]))"
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 95)}


def _number(title: str, description: str, query: str, colour: str, above: dict[int, str]) -> Panel:
    return Panel(title, description, {title: query}, "stat", colours=(colour, above))


def _in_phase(phase: str, colour: str) -> Panel:
    query = "sum({})".format(_series("groups", f'phase="{phase}"'))
    return _number(phase, f"Groups in the phase {phase}.", query, "text", {1: colour})


def _by_group(title: str, description: str, name: str, unit: str) -> Panel:
    query = f"max by (group_namespace, group) ({_series(f'group_{name}')})"
    return Panel(title, description, {"{{group_namespace}}/{{group}}": query}, unit=unit)


#: Each line of panels, from the top.
LINES = [
    [
        _in_phase("Ready", "green"),
        _in_phase("Recovering", "orange"),
        _in_phase("Failed", "red"),
        _number(
            "Stalled",
            "Groups that are past a time-out. Their Stalled condition says why.",
            f"sum({_series('groups_stalled')})",
            "text",
            {1: "red"},
        ),
        _number(
            "Leaders",
            "With none, no group is created, replaced or deleted.",
            f"sum({_series('leader')})",
            "red",
            {1: "green"},
        ),
        _number(
            "Replicas up",
            "Replicas of the operator that Prometheus can scrape.",
            f"sum(up{{{_OURS}}})",
            "red",
            {1: "green"},
        ),
    ],
    [
        Panel(
            "Groups by phase",
            "As the leader counts them.",
            {"{{phase}}": f"sum by (phase) ({_series('groups')})"},
        ),
        Panel(
            "Time to Ready",
            "For the groups that were created, changed or resumed in the 30 minutes before.",
            _quantiles("time_to_ready_seconds", "30m"),
            unit="s",
        ),
        Panel(
            "Firing alerts",
            "The chart's alerts. They need monitoring.alerts.",
            {"{{alertname}}": f'sum by (alertname) (ALERTS{{{_OURS}, alertstate="firing"}})'},
            when_empty="None",
        ),
    ],
    [
        _by_group("Step time", "Of each group that trains.", "step_seconds", "s"),
        _by_group(
            "Goodput",
            "`kubectl collective history` shows where the rest of a job's time went.",
            "goodput_ratio",
            "percentunit",
        ),
        _by_group(
            "Stragglers",
            "How much longer one rank makes each step. The group's status names it.",
            "straggler_slowdown_ratio",
            "percentunit",
        ),
    ],
    [
        Panel(
            "Recoveries by reason",
            "In the 30 minutes before. A group's status.lastFailure names the rank and the node.",
            {
                "{{reason}}": "round(sum by (reason) "
                f"(increase({_series('recovery_seconds_count')}[30m]))) > 0"
            },
            when_empty="None",
        ),
        Panel(
            "Time to recover",
            "From a failure to Ready again, for the recoveries of the 30 minutes before.",
            _quantiles("recovery_seconds", "30m"),
            unit="s",
        ),
        Panel(
            "Reconcile errors",
            "The leader's log names the groups. The cause Unexpected is a bug.",
            {"{{cause}}": _rate("reconcile_errors_total", "cause")},
            unit="ops",
        ),
    ],
    [
        Panel(
            "Groups waiting for a reconcile",
            "If this stays high, look at the leader's CPU, and for the code 429.",
            {"waiting": f"sum({_series('queue_depth')})"},
        ),
        Panel(
            "Time of a reconcile",
            "Most of it is spent waiting for the API server and its webhooks.",
            _quantiles("reconcile_seconds", "$__rate_interval"),
            unit="s",
        ),
        Panel(
            "API requests by status code",
            "429 is throttling, and none is a request with no answer. 404 and 409 are normal.",
            {"{{code}}": _rate("api_requests_total", "code")},
            unit="reqps",
        ),
    ],
    [
        Panel(
            "Operator's CPU",
            "In cores. A replica can use little more than one.",
            {"{{pod}}": f"rate(process_cpu_seconds_total{{{_OURS}}}[$__rate_interval])"},
        ),
        Panel(
            "Operator's memory",
            "Compare it with resources.limits.memory.",
            {"{{pod}}": f"process_resident_memory_bytes{{{_OURS}}}"},
            unit="bytes",
        ),
    ],
]


def render() -> str:
    datasource = {"type": "datasource", "name": "datasource", "query": "prometheus"}
    dashboard = {
        "uid": "kubecollective",
        "title": "kubecollective",
        "description": "CollectiveGroups, their recoveries, and the operator that serves them.",
        "tags": ["kubecollective"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {
            "list": [
                datasource | {"label": "Data source"},
                _variable("namespace", "Operator's namespace", "kubecollective_leader"),
                _variable("job", "Release", 'kubecollective_leader{namespace="$namespace"}'),
            ]
        },
        "panels": [{"id": number + 1, **panel} for number, panel in enumerate(_panels())],
    }
    return json.dumps(dashboard, indent=2) + "\n"


def _variable(name: str, label: str, series: str) -> Json:
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": _DATASOURCE,
        "query": f"label_values({series}, {name})",
        "refresh": 2,  # when the time range changes
        "sort": 1,
    }


def _panels() -> Iterator[Json]:
    top = 0
    for line in LINES:
        width, height = _COLUMNS // len(line), 4 if line[0].kind == "stat" else 8
        for column, panel in enumerate(line):
            place = {"x": column * width, "y": top, "w": width, "h": height}
            yield _panel(panel) | {"gridPos": place}
        top += height


def _panel(panel: Panel) -> Json:
    # A number is an instant query, or it would go on showing the last value of a dead operator.
    instant = panel.kind == "stat"
    defaults: Json = {"unit": panel.unit, "min": 0, "noValue": panel.when_empty}
    if instant:
        first, others = panel.colours
        steps = [{"value": at, "color": name} for at, name in [(None, first), *others.items()]]
        defaults |= {
            "color": {"mode": "thresholds"},
            "thresholds": {"mode": "absolute", "steps": steps},
        }
    return {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": _DATASOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "targets": [
            {
                "refId": chr(ord("A") + number),
                "expr": query,
                "legendFormat": legend,
                "instant": instant,
                "range": not instant,
            }
            for number, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on drift, and write nothing")
    return write_or_check({FILE: render()}, check=parser.parse_args().check, command=COMMAND)


if __name__ == "__main__":
    sys.exit(main())
