"""What completion offers. tests/matrix asks the real kubectl, and real shells."""

import shlex

import pytest

from kubecollective.plugin import cli, completion
from tests.mock_api import GROUPS

FILES = "the shell's own files"


def offered(line):
    """For a line that is typed up to the cursor."""
    words = shlex.split(line) + [""] * (line[-1:] in ("", " "))
    *lines, directive = completion.answer(cli.app, words)
    return {":4": [each.partition("\t")[0] for each in lines], ":0": FILES}[directive]


@pytest.fixture
def cluster(api):
    api.list(GROUPS.format("team"), "sft", "small", "rl")
    api.list(GROUPS.format("other"), "theirs")
    api.list("/api/v1/namespaces", "team", "other")
    roles = [{"role": "trainer"}, {"role": "rollout"}]
    group = {"metadata": {"name": "rl"}, "spec": {"workers": roles}}
    api.answers[GROUPS.format("team") + "/rl"] = group
    return api


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("st", ["status", "stop", "stacks"]),
        ("-n other ver", ["version"]),
        ("--ver", ["--version"]),
        ("logs sft --r", ["--rank", "--role"]),
        ("wait --h", ["--help"]),
        ("status -o ", ["text", "json"]),
        ("status --output=j", ["json"]),
        ("completion z", ["zsh"]),
        ("status ", ["sft", "small", "rl"]),
        ("logs -f s", ["sft", "small"]),
        ("logs --tail 5 r", ["rl"]),
        ("status sft ", []),
        ("wait sft --timeout ", []),
        ("-n other status ", ["theirs"]),
        ("status -nother ", ["theirs"]),
        ("status -n=other ", ["theirs"]),
        ("status --namespace=other ", ["theirs"]),
        ("status --context arn:aws:eks:one ", ["theirs"]),
        ("status -n o", ["other"]),
        ("--context arn:", ["arn:aws:eks:one"]),
        ("run rl --role ", ["trainer", "rollout"]),
        ("run --role ", []),
        ("run rl -- ", FILES),
        ("run rl -- python --role", FILES),
        ("local -f ", FILES),
        ("--kubeconfig=", FILES),
        ("status --typo=", []),
    ],
)
def test_what_is_offered(cluster, line, expected):
    assert offered(line) == expected


def test_a_cluster_that_refuses_or_is_not_configured_offers_nothing_in_silence(cluster, capsys):
    assert offered("status -n absent ") == offered("status --kubeconfig absent ") == []
    assert capsys.readouterr() == ("", "")


def test_a_name_cannot_add_lines_to_the_answer(cluster):
    cluster.list(GROUPS.format("team"), "a\n:0", "b")
    assert offered("status ") == ["b"]
