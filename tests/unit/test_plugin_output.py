"""How the client and the plugin show a status, stacks and the ranks' output."""

import io
import subprocess
import sys

import pytest
import typer
from rich.console import Console

import kubecollective
from kubecollective.api import CollectiveGroup
from kubecollective.client import readiness
from kubecollective.client.output import LineBuffer
from kubecollective.plugin import cli, options, stacks, status

FAILURE = {
    "role": "worker",
    "rank": 0,
    "pod": "pod-a",
    "node": "node2",
    "reason": "OOMKilled",
    "message": "out of [bold]memory",
    "logTail": "step 41 [/red]\nKilled",
}


def group(generation=1, **status):
    return CollectiveGroup.model_validate(
        {
            "metadata": {"name": "demo", "generation": generation},
            "spec": {"workers": [{"replicas": 2, "ranksPerPod": 2}]},
            "status": {"observedGeneration": 1, **status},
        }
    )


def true(type, **more):
    return [{"type": type, "status": "True", **more}]


def shown(subject):
    console = Console(file=io.StringIO(), width=200)
    status.show(subject, console)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_status_shows_ranks_by_node_and_the_last_failure_without_reading_it_as_markup():
    pods = [
        {"name": "pod-a", "node": "node2", "firstRank": 0},
        {"name": "pod-b", "node": "node1", "firstRank": 2},
    ]
    lines = shown(group(workers=[{"role": "worker", "pods": pods}], lastFailure=FAILURE))
    assert lines[-7:] == [
        "NODE ROLE RANKS POD",
        "node1 worker 2-3 pod-b",
        "node2 worker 0-1 pod-a",
        "",
        "Last failure: OOMKilled (role worker, rank 0, pod pod-a, node node2): out of [bold]memory",
        "| step 41 [/red]",
        "| Killed",
    ]


def test_status_shows_links():
    link = {"name": "weights", "backend": "gloo", "worldSize": 3, "ready": True, "epoch": 7}
    assert shown(group(links=[link]))[-1] == "weights True 3 gloo 7"


def test_status_says_when_the_operator_has_not_observed_the_spec():
    assert "The operator has not acted on the present spec yet." in shown(group(generation=2))


def test_the_status_of_an_earlier_spec_is_neither_ready_nor_failed():
    assert readiness.is_true(group(conditions=true("Ready")), "Ready")
    assert not readiness.is_true(group(2, conditions=true("Ready")), "Ready")
    assert not readiness.blocked_reason(group(2, phase="Failed", conditions=true("Stalled")))


def test_a_stalled_group_is_blocked_with_its_reason_and_its_last_failure():
    stalled = true("Stalled", reason="BudgetSpent", message="it failed 4 times")
    why = readiness.blocked_reason(group(conditions=stalled, lastFailure=FAILURE))
    assert "BudgetSpent: it failed 4 times. Last failure: OOMKilled (role worker, rank 0" in why
    assert not readiness.blocked_reason(group(phase="Recovering", lastFailure=FAILURE))


def test_a_stalled_group_is_not_said_to_have_failed():
    stalled = true("Stalled", reason="SlowFabric", message="node3 is slow")
    assert " is stalled: SlowFabric" in readiness.blocked_reason(group(conditions=stalled))
    assert " has failed: " in readiness.blocked_reason(group(phase="Failed", conditions=stalled))


def test_a_short_option_takes_an_equals_sign_but_the_users_command_is_left_alone():
    read = cli.normalize_short_options(["run", "g", "-n=a=b", "--role=c", "--", "ls", "-n=a"])
    assert read == ["run", "g", "-na=b", "--role=c", "--", "ls", "-n=a"]


def test_equal_stacks_are_grouped_and_the_odd_one_comes_last():
    entries = [
        {"role": "w", "rank": rank, "pod": f"p{rank // 2}", "stack": "x" if rank == 1 else "y"}
        for rank in (3, 2, 1, 0)
    ]
    groups = [(each.stack, each.ranks, each.pods) for each in stacks.group_by_stack(entries)]
    assert groups == [("y", [0, 2, 3], ["p0", "p1"]), ("x", [1], ["p0"])]


def test_durations_are_read_as_kubectl_reads_them():
    parsed = [options.parse_duration(text) for text in ("90", "1.5s", "1h30m", "20ms")]
    assert parsed == [90, 1.5, 5400, 0.02]
    for text in ("", "soon", "-1s", "5d"):
        with pytest.raises(typer.BadParameter):
            options.parse_duration(text)


def test_output_is_cut_into_whole_lines_even_inside_a_character():
    seen = []
    lines = LineBuffer(lambda rank, line: seen.append((rank, line)))
    for rank, data in [(0, b"caf\xc3"), (1, b"1%\r2%\rend"), (0, b"\xa9\n\xff\n")]:
        lines.add(rank, data)
    lines.finish()
    assert seen == [
        *((1, "1%\r"), (1, "2%\r"), (1, "end\r")),
        *((0, "café\n"), (0, "\ufffd\n"), (1, "\n")),
    ]


def test_every_exported_name_exists():
    assert all(getattr(kubecollective, name).__name__ == name for name in kubecollective.__all__)


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from kubecollective import connect, RankError", "kubernetes pydantic ray torch"),
        ("import kubecollective.plugin.cli", "ray torch"),
    ],
)
def test_the_client_imports_nothing_that_its_machine_may_lack(statement, unwanted):
    script = f"import sys; sys.modules.update(dict.fromkeys({unwanted.split()})); {statement}"
    subprocess.run([sys.executable, "-c", script], check=True)
