"""`%%ranks` and a group's table, in a real Jupyter kernel."""

import re
import textwrap

import pytest

from tests import kernels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(local_group, folder):
    with kernels.started(folder) as manager:
        kernel = kernels.Kernel(manager)
        source = "%load_ext kubecollective\nimport kubecollective as kc\ngroup = kc.connect()"
        assert kernel.run(source) == kernels.Shown()
        yield kernel
        kernel.client.stop_channels()


@pytest.fixture
def cell(kernel):
    def run(source, line="group", **options):
        return kernel.run(f"%%ranks {line}\n{textwrap.dedent(source).strip()}\n", **options)

    return run


def test_variables_last_and_equal_output_and_values_are_grouped(kernel, cell):
    source = """
        import sys, torch, torch.distributed as dist
        total = torch.tensor(ctx.rank + 1)
        dist.all_reduce(total)
        print("start")
        print("odd" if ctx.rank % 2 else "even")
        print("end")
        print("careful", file=sys.stderr)
    """
    printed = "[ranks 0-2] start\n[ranks 0, 2] even\n[rank 1] odd\n[ranks 0-2] end\n"
    # A line then waits for the slowest rank, however late that is.
    kernel.run("from unittest import mock")
    kernel.run("held = mock.patch('kubecollective.notebook.output.HOLD_SECONDS', 60); held.start()")
    shown = cell(source)
    kernel.run("held.stop()")
    assert shown == kernels.Shown(printed, "[ranks 0-2] careful\n")
    assert cell("total").value == "[ranks 0-2] tensor(6)"
    assert cell("ctx.rank // 2").value == "[ranks 0-1] 0\n[rank 2] 1"
    assert kernel.run("%%ranks group\n\n  n = total.item()\n  n").value == "[ranks 0-2] 6"
    assert cell("total;  # hidden").value is None


def test_cells_share_one_event_loop_and_an_interrupted_one_does_not_go_on(cell):
    source = """
        import asyncio
        queue = asyncio.Queue()
        later = asyncio.create_task(queue.get())
        await asyncio.create_task(asyncio.sleep(0, "slept"))
    """
    assert cell(source).value == "[ranks 0-2] 'slept'"
    assert cell("await queue.put('lasted')\nawait later").value == "[ranks 0-2] 'lasted'"
    assert "timed out" in cell("await queue.get()", "group --timeout 0.2").error
    assert cell("await queue.put(1)\nawait asyncio.sleep(0)\nqueue.qsize()").value[-1] == "1"
    error = cell("await asyncio.sleep(0)\n1 / 0").error
    assert re.findall(r'File "(.{5}).*line (\d+)', error) == [("<cell", "3")]


def test_a_group_is_given_by_name_or_as_a_role_and_ranks_can_be_chosen(kernel, cell):
    kernel.run("workers = group.role('worker')")
    assert cell("ctx.role", "warm --role worker -r 0,2").value == "[ranks 0, 2] 'worker'"
    assert cell("ctx.rank", "workers --ranks 1-2").value == "[rank 1] 1\n[rank 2] 2"
    assert "there is no rank 3: the ranks are 0 to 2" in cell("1", "group -r 0-3").error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "arguments are required: name"),
        ("group -r 2-1", "write ranks as in 0 or 0-3,5, not '2-1'"),
        ("group --timeout nan", "give a positive number of seconds"),
        ("group --role trainer", "choose a role of group warm: --role worker"),
        ("grop", "no variable 'grop' holds a Group or a Role, and connecting to that group failed"),
    ],
)
def test_a_wrong_line_says_what_to_change(cell, line, message):
    shown = cell("print('ran')", line)
    assert message in shown.stderr + shown.error
    assert shown.stdout == ""


def test_classes_and_functions_behave_as_in_a_notebook(cell):
    source = """
        from __future__ import annotations
        import dataclasses, inspect, pickle, typing
        import kubecollective as kc

        @dataclasses.dataclass
        class Point:
            x: int
            next: Point | None = None

        def scaled(point):
            return point.x * scale
    """
    assert cell(source).value is None
    source = """
        scale: NotDefined = 10
        assert pickle.loads(pickle.dumps(Point(1))) == Point(1)
        assert typing.get_type_hints(Point)["next"] == Point | None
        assert inspect.getsource(scaled).endswith("point.x * scale\\n")
        del annotations, __annotations__
        __name__, [scaled(point) for point in kc.all_gather(Point(ctx.rank))]
    """
    assert cell(source).value == "[ranks 0-2] ('__main__', [0, 10, 20])"


def test_the_callers_modules_travel_and_an_edit_takes_effect(cell, folder):
    for text in ("old", "newer"):
        (folder / "settings.py").write_text(f"NAME = {text!r}")
        assert cell("import settings\nsettings.NAME").value == f"[ranks 0-2] {text!r}"


def test_an_error_shows_the_rank_and_the_lines_of_the_cells(kernel, cell):
    cell("def share(n):\n    return 1 / n")
    number = int(kernel.run("len(In) - 1").value)
    error = cell("kept = 'yes'\nshare(ctx.rank - 1)").error
    assert error.startswith("RankError: rank 1 raised ZeroDivisionError: division by zero\n")
    assert re.findall(r'File "(.*?),.*", line (\d+), in .*\n +(.*)', error) == [
        (f"<cell {number + 1}", "3", "share(ctx.rank - 1)"),
        (f"<cell {number - 1}", "3", "return 1 / n"),
    ]
    assert error.count("File ") == 2
    assert cell("kept").value == "[ranks 0-2] 'yes'"


def test_a_syntax_error_is_shown_while_the_ranks_are_busy(kernel, cell):
    kernel.run("import time\nbusy = group.submit(lambda ctx: time.sleep(600))")
    error = cell("x = 1\ny = (").error
    assert re.search(r"does not compile:\n.*line 3\n +y = \(", error), error
    assert "without IPython's ! and % commands" in cell("!nvidia-smi").error
    assert kernel.run("busy.cancel()").value == "True"


def test_a_syntax_error_in_a_clients_first_cell_comes_from_the_ranks(kernel, cell):
    kernel.run("fresh = kc.connect()")
    error = cell("y = (", "fresh").error
    assert re.match(r"RankError: .*SyntaxError", error, re.DOTALL)
    assert set(re.findall(r'File "(.{5})', error)) == {"<cell"}


def test_output_appears_while_a_cell_runs_and_an_interrupt_reaches_the_ranks(kernel, cell):
    source = """
        import time
        try:
            print("asleep")
            time.sleep(600)
        finally:
            woken = True
    """
    waiting = {0, 1, 2}

    def interrupt_once_all_sleep(shown):
        for first, last in re.findall(r"(\d)(?:-(\d))?", shown.stdout):
            waiting.difference_update(range(int(first), int(last or first) + 1))
        if not waiting:
            kernel.interrupt()

    shown = cell(source, on_output=interrupt_once_all_sleep)
    assert shown.error == "KeyboardInterrupt: the cell is interrupted on the ranks too"
    assert cell("woken").value == "[ranks 0-2] True"
    assert "timed out after 0.2 s" in cell("time.sleep(600)", "group --timeout 0.2").error


def test_a_breakpoint_gives_a_prompt_below_the_cell(cell):
    source = """
        secret = 40 + ctx.rank
        if ctx.rank == 1:
            print("before")
            breakpoint()
            print("after")
        secret
    """
    shown = cell(source, typed=["list", "secret = secret * 2", "continue"])
    assert re.search(r"\[rank 1\] before\n.*if ctx.rank == 1:.*after\n$", shown.stdout, re.DOTALL)
    assert shown.value == "[rank 0] 40\n[rank 1] 82\n[rank 2] 42"


def test_with_debug_the_rank_that_raises_gives_a_prompt(cell):
    source = "def share(n):\n    return 1 / n\nshare(ctx.rank - 2)"
    shown = cell(source, "group --debug", typed=["p 'n is', n", "continue"])
    assert "('n is', 0)" in shown.stdout
    assert shown.error.startswith("RankError: rank 2 raised ZeroDivisionError")


def test_a_function_of_the_kernel_has_a_source_for_another_python(kernel):
    source = """
        import asyncio, math
        from kubecollective_worker.pickling import pickler
        %env UNUSED=1
        await asyncio.sleep(0)
        def floor(x):
            return math.floor(x)
        pickler.loads(pickler.dumps(lambda: floor(7.5), as_source=True))()
    """
    assert kernel.run(textwrap.dedent(source)).value == "7"


def test_a_group_is_shown_as_a_table(kernel, local_group):
    (pod,) = local_group.status().workers[0].pods
    for expression in ("group", "group.role('worker')"):
        shown = kernel.run(expression)
        assert shown.value.splitlines()[-1].split() == [pod.node, "worker", "0-2", pod.name]
        assert f">{pod.name}</td>" in shown.data["text/html"]


def test_the_user_is_told_when_the_variables_are_lost(kernel, cell):
    assert cell("mark = 1").value is None
    assert cell("mark", "warm").value == "[ranks 0-2] 1"
    kernel.run("group.reset()")
    # That client has no GroupReformed to get, since the reset was its own.
    shown = cell("mark")
    assert "NameError" in shown.error
    assert "The process is new, so the variables of earlier cells are gone." in shown.stderr
    assert re.match("GroupReformed: .*run those cells again", cell("mark", "warm").error, re.DOTALL)
    assert cell("1", "warm") == kernels.Shown(data={"text/plain": "[ranks 0-2] 1"})
