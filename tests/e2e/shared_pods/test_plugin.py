"""`kubectl collective`, through kubectl itself. tests/local has what needs no cluster."""

import contextlib
import json

import pytest

from hack.waiting import wait_for
from tests.plugin_processes import Plugin

TRAIN = """
import os, sys, torch, torch.distributed as dist
from settings import STEP
dist.init_process_group("gloo")
value = torch.tensor(STEP * dist.get_rank())
dist.all_reduce(value)
print(value.item(), sys.argv[1:], os.path.exists("secret.txt"))
dist.destroy_process_group()
"""


@pytest.fixture
def plugin(home, first_wait, tmp_path):
    with contextlib.closing(Plugin(["kubectl", "collective", "-n", home], tmp_path)) as plugin:
        yield plugin


def test_wait_shows_progress_until_ready(first_wait, plugin):
    assert first_wait.stdout == "tally is Ready: 2 ranks\n"
    assert "Ready (2/2 ranks)" in first_wait.stderr.splitlines()[-1]
    assert "never succeeds" in plugin("wait", "tally", "--for=succeeded", code=1)


def test_status_shows_conditions_and_ranks_by_node(plugin):
    plugin("wait", "tally")
    status = json.loads(plugin("status", "tally", "-o", "json"))
    rows = [line.split() for line in plugin("status", "tally").splitlines()]
    assert ["Initialized", "True"] in [row[:2] for row in rows]
    pods = status["workers"][0]["pods"]
    assert len({pod["node"] for pod in pods}) == 2
    for pod in pods:
        assert [pod["node"], "worker", str(pod["firstRank"]), pod["name"]] in rows


def test_run_sends_the_folder_and_each_edit(plugin, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / ".gitignore").write_text("secret.*")
    (tmp_path / "secret.txt").touch()
    arguments = ["-n", "$HOME; `x`", "a b"]
    for step in (3, 4):
        (tmp_path / "settings.py").write_text(f"STEP = {step}")
        lines = plugin("run", "tally", "--", "python", "train.py", *arguments).splitlines()
        for rank in (0, 1):
            assert f"[rank {rank}] {step} {arguments} False" in lines


def test_logs_are_by_rank_and_can_be_followed(group, plugin):
    group.run(lambda ctx: print(f"old words of {ctx.rank}"))
    expected = {"[rank 0] old words of 0", "[rank 1] old words of 1"}
    wait_for(lambda: expected <= set(plugin("logs", "tally").splitlines()), "both ranks' lines")
    follower = plugin.start("logs", "tally", "--rank=1", "--follow", "--pods")
    for awaited in ("[rank 1] old words of 1\n", "[rank 1] new words\n"):
        for line in iter(follower.stdout.readline, awaited):
            assert line.startswith("[rank 1]")
        group.run(lambda ctx: print("new words"))
    assert "there is no rank 2" in plugin("logs", "tally", "-r2", code=1)


def test_mistakes_get_one_clear_line(plugin):
    assert "no CollectiveGroup absent" in plugin("status", "absent", code=1)
    assert "cannot use the kubeconfig" in plugin("status", "tally", "--kubeconfig=absent", code=1)
