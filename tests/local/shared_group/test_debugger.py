"""`breakpoint()` and `debug` in calls and under `run`, with the prompt at the caller."""

import contextlib
import datetime
import io
import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pexpect
import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.contracts import debugger
from kubecollective_worker.process_groups import kept_groups, timeouts
from tests import kernels
from tests.plugin_processes import Plugin


@pytest.fixture
def group(local_group):
    with kc.connect() as client:
        yield client


@pytest.fixture
def type_in(monkeypatch):
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))


def identities(group):
    return group.run(lambda ctx: (ctx.epoch, os.getpid(), sys.gettrace()))


def test_ranks_get_prompts_in_turn_and_stepping_ends_with_the_call(group, type_in, capsys):
    def step(ctx):
        value = 10 * ctx.rank
        if ctx.rank:
            breakpoint()
        value += 1
        return value

    before = identities(group)
    commands = ["p f'rank={ctx.rank}'", "where", "value = 1000 + value", "n", "n", "n"]
    type_in(*commands, *commands)
    assert group.run(step) == [1, 1011, 1021]
    shown = capsys.readouterr().out
    for rank in (1, 2):
        assert f"[rank {rank}] (Pdb) 'rank={rank}'" in shown
    assert "kubecollective_worker" not in shown
    assert identities(group) == before


def test_debug_prompts_once_where_a_rank_raised_and_then_raises_as_run_does(group, type_in, capsys):
    def divide(ctx, by):
        divisor = by if ctx.rank == 2 else 1
        return 6 // divisor

    with pytest.raises(kc.RankError) as plain:
        group.run(divide, 0)
    type_in("p divisor, ctx.rank", "c")
    with pytest.raises(kc.RankError) as debugged:
        group.debug(divide, 0)
    assert "[rank 2] (Pdb) (0, 2)" in capsys.readouterr().out
    assert (str(debugged.value), debugged.value.rank) == (str(plain.value), 2)
    assert debugged.value.traceback == plain.value.traceback
    assert group.rank(2).debug(divide, by=3) == 2

    with pytest.raises(kc.RankError, match="KeyError"):
        group.role("worker").debug(lambda ctx: {}["typo"])  # The input has ended.
    assert capsys.readouterr().out.count("(Pdb)") == 1


def test_a_future_prompts_its_waiter_and_a_timeout_ends_a_command(group, type_in):
    def stop(ctx):
        value = 1
        breakpoint()
        return value

    before = identities(group)
    type_in("value = 2", "c")
    assert group.rank(1).submit(stop).result(60) == 2
    type_in("import time; time.sleep(600)")
    with pytest.raises(TimeoutError):
        group.rank(1).run(stop, timeout=1)
    assert identities(group) == before


def test_without_input_the_printed_command_attaches(group, capsys):
    def stop(ctx):
        value = 1
        breakpoint()
        return value

    future, printed = group.rank(2).submit(stop), io.StringIO()

    def hint():
        printed.write(capsys.readouterr().out)
        return re.search(r"no prompt, run: (.*)", printed.getvalue())

    command = wait_for(hint, "the rank's notice")[1]
    command = command.replace("kubectl collective", "kubectl-collective")
    environment = {k: v for k, v in os.environ.items() if k != "KUBECOLLECTIVE_LOCAL"}

    def attach(typed):
        options = {"input": typed, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-c", command], timeout=60, check=True, **options)

    assert "still waits" in attach("value = 5\r\n").stderr
    assert "-> return value" in attach("c\n").stdout or sys.version_info >= (3, 13)
    assert future.result(60) == 5


def test_a_terminal_shows_the_callers_source_and_ctrl_c_cancels(group, tmp_path):
    script = """
        import linecache, os
        import kubecollective as kc

        def step(ctx):
            breakpoint()
            return "only the caller has this line"

        linecache.getlines(__file__)
        os.remove(__file__)
        try:
            kc.connect().rank(0).run(step)
        except KeyboardInterrupt:
            print("cancelled")
    """
    (tmp_path / "caller.py").write_text(textwrap.dedent(script))
    before = identities(group)
    with pexpect.spawn(sys.executable, [str(tmp_path / "caller.py")], timeout=60) as terminal:
        terminal.expect_exact("[rank 0] (Pdb) ")
        terminal.sendline("ll")
        terminal.expect(r"def step\(ctx\):.*only the caller has this line.*\(Pdb\) ")
        terminal.sendintr()

        def cancelled():
            """readline misses a signal that comes just after its prompt, until the next signal."""
            terminal.kill(signal.SIGWINCH)
            return terminal.expect_exact([pexpect.TIMEOUT, "cancelled"], timeout=1)

        wait_for(cancelled, "Ctrl-C to cancel the call", timeout=60)
    assert identities(group) == before


def test_run_prompts_at_the_plugin_and_respects_pythonbreakpoint(local_group, tmp_path):
    script = "import os\nif os.environ['RANK'] == '1':\n    x = 1\n    breakpoint()\n    print(x)\n"
    (tmp_path / "train.py").write_text(script)

    def run(*words):
        command = ["kubectl-collective", "run", "warm", *words, "python", "train.py"]
        options = {"cwd": tmp_path, "input": "x = 42\nc\n", "capture_output": True, "text": True}
        return subprocess.run(command, timeout=120, check=True, **options).stdout

    assert re.search(r"<module>.*\[rank 1\] \(Pdb\) .*\[rank 1\] 42\n", run("--"), re.S)
    assert [json.loads(line)["text"] for line in run("-ojson", "--").splitlines()][1:] == ["42"]
    assert run("--", "env", "PYTHONBREAKPOINT=0") == "[rank 1] 1\n"


def test_a_detached_run_waits_for_a_prompt_that_outlasts_a_killed_client(local_group, tmp_path):
    script = "import os\nif os.environ['RANK'] == '1':\n    x = 1\n    breakpoint()\n    exit(x)\n"
    (tmp_path / "train.py").write_text(script)
    with contextlib.closing(Plugin(["kubectl-collective"], tmp_path)) as plugin:
        plugin("run", "warm", "--detach", "--", "python", "train.py")
        follower = plugin.start("logs", "warm", "-f")
        assert "kubectl collective debug warm -r 1" in follower.stdout.readline()
        with pexpect.spawn("kubectl-collective", ["debug", "warm"], timeout=60) as terminal:
            for line in ("x = 42", ""):
                terminal.expect_exact("[rank 1] (Pdb) ")
                terminal.sendline(line)
            terminal.kill(signal.SIGKILL)
        subprocess.run(
            ["kubectl-collective", "debug", "warm"], input=b"c\n", check=True, timeout=60
        )
        assert follower.wait(60) == 42


def test_output_that_looks_like_a_notice_takes_no_input(group, type_in):
    def imitate(ctx):
        if ctx.rank == 0:
            print(debugger.notice("stopped at a.py:1", "a command").decode(), flush=True)
        elif ctx.rank == 1:
            breakpoint()
        return ctx.rank

    type_in("c", "unread")
    assert group.run(imitate, timeout=60) == [0, 1, 2]
    assert sys.stdin.read() == "unread\n"


def test_only_the_timeouts_that_the_user_did_not_choose_are_lifted(group):
    def hours(ctx):
        import torch
        import torch.distributed as dist

        made = [dist.new_group(), dist.new_group(timeout=datetime.timedelta(hours=1))]
        backends = [each._get_backend(torch.device("cpu")) for each in (ctx.group, *made)]
        found = [backend.options._timeout.total_seconds() / 3600 for backend in backends]
        for each in made:
            dist.destroy_process_group(each)
        return found

    assert group.run(hours) == [[12, 12, 1]] * 3


def test_a_notebook_prompts_in_its_input_box_with_the_cells_source(local_group, tmp_path):
    function = "def step(ctx):\n    x = 1\n    breakpoint()\n    return x  # in the cell\n"
    with kernels.started(tmp_path) as manager:
        kernel = kernels.Kernel(manager)
        kernel.run(f"%load_ext kubecollective\nimport kubecollective as kc\n{function}")
        shown = kernel.run("kc.connect().rank(1).run(step)", typed=["list", "x = 2", "c"])
        assert (shown.value, "return x  # in the cell" in shown.stdout) == ("2", True)
        cell = "%%ranks warm -r 2\nedited = 1\nbreakpoint()\nedited += 1\nedited"
        assert kernel.run(cell, typed=["edited = 6", "c"]).value == "[rank 2] 7"
        kernel.client.stop_channels()


def test_a_kept_group_stays_lifted_for_collectives_but_not_for_receives(group):
    def make(ctx):
        import torch.distributed as dist

        dist.barrier()  # The short timeout is also that of the rendezvous.
        ctx.state["short"] = dist.new_group(timeout=datetime.timedelta(seconds=2))
        timeouts.lift(ctx.state["short"])

    def typo(ctx):
        import torch.distributed as dist

        return dist.barrier() if ctx.rank else {}["typo"]

    def receive(ctx):
        import torch

        backend = ctx.state["short"]._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timeouts.LIFTED
        if ctx.rank == 0:
            torch.distributed.recv(torch.zeros(1), 1, ctx.state["short"])

    def destroy(ctx):
        import torch.distributed as dist

        dist.destroy_process_group(ctx.state.pop("short"))

    if not kept_groups.SUPPORTED:
        pytest.skip("this torch cannot keep a process group")
    group.run(make)
    with pytest.raises(kc.RankError, match="typo"):
        group.run(typo)
    with pytest.raises(kc.RankError, match="Timed out waiting 2000ms"):
        group.run(receive, timeout=30)
    group.run(destroy)
