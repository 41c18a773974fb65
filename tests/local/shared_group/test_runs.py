"""`run --detach`, `logs` and `stop`, on a local group."""

import contextlib
import json
import signal

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import processes
from tests.plugin_processes import Plugin


@pytest.fixture
def plugin(local_group, tmp_path):
    with contextlib.closing(Plugin(["kubectl-collective"], tmp_path)) as plugin:
        yield plugin


def test_a_detached_run_outlives_its_clients_and_ends_as_an_attached_one(
    local_group, plugin, tmp_path
):
    script = (
        'echo "up $RANK"; until [ -e "$0" ]; do sleep 0.05; done; '
        '[ "$RANK" != 1 ] || { echo oops >&2; exit 7; }'
    )
    plugin("run", "warm", "--detach", "--", "sh", "-c", script, str(tmp_path / "go"))
    interrupted = plugin.start("logs", "warm", "-f", "-r", "2", "-o", "json")
    follower = plugin.start("logs", "warm", "-f")
    assert json.loads(interrupted.stdout.readline())["text"] == "up 2"
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(60) == 130
    early = sorted(follower.stdout.readline() for _ in range(3))
    assert early == [f"[rank {rank}] up {rank}\n" for rank in range(3)]
    (tmp_path / "go").touch()
    assert (follower.stdout.read(), follower.wait(60)) == ("[rank 1] oops\n", 7)
    assert "on rank 1, the command ended with exit code 7" in follower.stderr.read()
    assert plugin("logs", "warm", "--tail=1") == "[rank 1] oops\n"
    run = wait_for(lambda: (run := local_group.status().runs[0]).completion_time and run, "status")
    assert (run.state, run.rank, run.exit_code, run.log_tail) == ("Failed", 1, 7, "up 1\noops\n")


def test_a_caller_learns_why_it_waits_and_runs_once_the_run_is_stopped(local_group, plugin, caplog):
    def sleepers():
        return list(processes(local_group.folder).values()).count("sleep 618")

    plugin("run", "warm", "-d", "--", "sleep", "618")
    with kc.connect() as group:
        behind = group.submit(lambda ctx: ctx.rank)
        wait_for(lambda: "Waiting for the detached run of `sleep 618`" in caplog.text, "a notice")
        wait_for(lambda: sleepers() == 3, "each rank's command to start")
        assert "`sleep 618` was stopped after" in plugin("stop", "warm")
        assert (sleepers(), behind.result(60)) == (0, [0, 1, 2])


def test_pull_fetches_what_a_failed_command_wrote_and_does_not_send_it_back(plugin, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    (tmp_path / "out/edited").write_text("new")
    (tmp_path / "out/1").write_text("of an earlier run")
    script = (
        "mkdir -p out; trap 'sleep 0.5; echo saved > out/$RANK; exit' TERM; touch up.$RANK; "
        'if [ "$RANK" = 0 ]; then until [ -e up.1 -a -e up.2 ]; do sleep 0.05; done; '
        "ls out/mine > '~a b'; touch -t 200101010000 out/edited; exit 7; fi; sleep 618 & wait"
    )
    pulls = ("--pull=absent", "--pull=out/", "--pull=~a b")
    output = plugin("run", "warm", *pulls, "--", "sh", "-c", script, code=7)
    assert "absent was not pulled: rank 0 has no" in output
    assert "newer here than in the pods, and stay. `cp` replaces them: edited" in output
    assert "Pulled out: 2 files." in output
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    found = {str(path.relative_to(tmp_path)): path.read_text() for path in files}
    saved = {"out/1": "saved\n", "out/2": "saved\n", "~a b": ""}
    assert found == {"out/mine": "", "out/edited": "new", **saved}
    plugin("run", "warm", "--pull=absent", "--", "true", code=1)
