"""What calls promise, on a warm group: order, errors, interruption, own code and lost state."""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
import torch.distributed as dist

import kubecollective as kc
from kubecollective.client import packing
from kubecollective.client.own_code import OwnCode
from kubecollective_worker.contracts import limits
from kubecollective_worker.pickling import pickler
from tests import pairing_cases
from tests.local_groups import processes

RANKS = 3


@pytest.fixture(scope="module", autouse=True)
def pickle_functions_by_value():
    """As from a notebook. Otherwise each rank would import this module, and pytest."""
    pickler.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    pickler.cloudpickle.register_pickle_by_value(pairing_cases)
    yield
    pickler.cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def connect(local_group, monkeypatch):
    monkeypatch.setattr(packing, "_own_code", OwnCode())
    with contextlib.ExitStack() as stack:
        yield lambda output=None: stack.enter_context(kc.connect(output=output))


@pytest.fixture
def group(connect):
    return connect()


@pytest.fixture
def start_client(local_group, tmp_path):
    """Starts a script as a process of its own, in which `group` is connected."""
    processes = []

    def start(script, **modules):
        folder = tmp_path / str(len(processes))
        folder.mkdir()
        modules["main"] = "import kubecollective as kc\ngroup = kc.connect()\n"
        modules["main"] += textwrap.dedent(script)
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(text)
        command = [sys.executable, "-u", "main.py"]
        processes.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def output_of(process):
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0
    return output.splitlines()


def total(ctx, x):
    value = torch.tensor(x + ctx.rank)
    dist.all_reduce(value)
    return value.item()


def assert_sums_are_right(group, x=1000):
    assert group.run(total, x, timeout=60) == [RANKS * x + sum(range(RANKS))] * RANKS


def epoch_of(group):
    return group.rank(0).run(lambda ctx: ctx.epoch)


def sleep_loudly(ctx):
    print("asleep")
    time.sleep(600)


def test_results_come_in_rank_order_with_arguments_and_context(group):
    def describe(ctx, a, *, function):
        return ctx.rank, ctx.world_size, dist.get_rank(), str(ctx.device), ctx.role, a + function

    expected = [(rank, RANKS, rank, "cpu", "worker", 3) for rank in range(RANKS)]
    assert group.run(describe, 1, function=2) == expected
    assert group.role("worker").submit(describe, 1, function=2).result() == expected
    assert group.rank(2).run(describe, 1, function=2) == expected[2]


def test_a_notebooks_class_comes_back_as_the_same_class(group):
    @dataclasses.dataclass
    class Point:
        x: int

    async def shift(ctx, point):
        return Point(point.x + ctx.rank)

    assert group.run(shift, Point(5)) == [Point(5 + rank) for rank in range(RANKS)]


def test_state_and_the_actor_outlive_the_client(connect):
    with connect() as first:
        first.run(lambda ctx: ctx.state.update(kept=ctx.rank))
        before = first.call("total")[0]
        first.call("add", [1, 2, 3, 4])
    second = connect()
    assert second.run(lambda ctx: ctx.state["kept"]) == list(range(RANKS))
    assert second.call("total") == [before + 10] * RANKS
    with pytest.raises(kc.RankError, match="'Tally' object has no attribute 'totl'"):
        second.rank(1).call("totl")


def test_the_garbage_collector_skips_torchs_objects_and_not_the_users(group):
    def walked(ctx):
        import gc

        seen = set(map(id, gc.get_objects()))
        return gc.isenabled(), id(torch.nn.Module) in seen, id(walked) in seen

    assert group.run(walked, timeout=60) == [(True, False, True)] * RANKS


def test_no_dashboard_runs_and_a_rank_can_still_call_ray(group, local_group):
    def use_ray(ctx):
        import ray.util.metrics

        ray.util.metrics.Counter("steps").inc()
        task = ray.remote(num_cpus=0, runtime_env={"env_vars": {"WORD": "hi"}}, max_calls=1)
        return ray.get(task(lambda: os.environ["WORD"]).remote())

    assert group.rank(0).run(use_ray, timeout=120) == "hi"
    titles = "\n".join(processes(local_group.folder).values())
    assert re.search("ray::RuntimeEnvAgent|runtime_env/agent/main.py", titles)
    assert not re.search(r"ray::Dashboard|/dashboard\.py", titles)


def test_what_ranks_print_in_any_way_comes_back(connect):
    def chatter(ctx):
        print("python")
        os.write(2, b"native\n")
        print("no newline", end="")

    lines = []
    connect(lambda *line: lines.append(line)).run(chatter)
    for rank in range(RANKS):
        assert [text for r, text in lines if r == rank] == ["python\n", "native\n", "no newline\n"]


def test_a_flood_of_output_is_cut_with_a_note_and_keeps_its_end(connect):
    lines = []
    group = connect(lambda rank, line: lines.append(line))
    group.rank(0).run(lambda ctx: print(("x" * 999 + "\n") * 20_000 + "the end"))
    assert lines[-1] == "the end\n"
    assert len(lines) == 20_001 or any("left out" in line for line in lines)


@pytest.mark.slow
def test_eight_callers_making_ten_thousand_all_reduces_get_none_wrong(connect):
    def right_sums(caller):
        client, numbers = clients[caller % 4], range(caller, 10_000, 8)
        return sum(client.run(total, x) == [3 * x + 3] * RANKS for x in numbers)

    clients = [connect() for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(right_sums, range(8))) == 10_000


def test_one_clients_calls_run_in_the_order_in_which_it_made_them(group):
    group.run(lambda ctx: ctx.state.update(order=[]))
    for number in range(100):
        group.submit(lambda ctx, n: ctx.state["order"].append(n), number)
    assert group.run(lambda ctx: ctx.state["order"]) == [list(range(100))] * RANKS


def test_an_error_beside_a_blocked_collective_names_its_rank_and_pairs_with_nothing(group):
    def fail_on_one(ctx):
        if ctx.rank == 1:
            raise KeyError("the cause")
        return total(ctx, -1)

    group.run(lambda ctx: ctx.state.update(survivor=os.getpid()))
    with pytest.raises(kc.RankError) as caught:
        group.run(fail_on_one, timeout=60)
    assert caught.value.rank == 1
    assert "had begun a collective that rank 1 never will" in caught.value.message
    assert "in fail_on_one" in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)
    assert_sums_are_right(group)
    assert group.run(lambda ctx: ctx.state["survivor"] == os.getpid()) == [True] * RANKS


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda ctx: total(ctx, 1) / 0, "ZeroDivisionError"),
        (lambda ctx: sys.exit(3) if ctx.rank else time.sleep(600), "SystemExit: 3"),
        (lambda ctx: threading.Lock(), "cannot pickle"),
        (lambda ctx: bytes(limits.MAX_RESULT_BYTES // RANKS), "may return 128 MiB in all"),
    ],
)
def test_an_error_that_leaves_the_ranks_in_step_keeps_the_communicator(group, function, words):
    epoch = epoch_of(group)
    with pytest.raises(kc.RankError, match=words):
        group.run(function, timeout=60)
    assert_sums_are_right(group)
    assert epoch_of(group) == epoch


@pytest.mark.parametrize(
    "case",
    [
        pairing_cases.a_send_on_every_rank,
        pairing_cases.old_threads_that_are_kept_off_the_roles_group,
        pairing_cases.a_thread_with_its_own_group_across_calls,
    ],
)
def test_nothing_that_one_call_began_pairs_with_a_later_call(group, case):
    pairing_cases.check(case, group)


def test_a_call_that_uses_a_group_of_an_earlier_epoch_is_told_why_it_is_gone(group):
    group.run(lambda ctx: ctx.state.update(old=dist.new_group(backend="ray")))
    with pytest.raises(TimeoutError, match="lose their process groups"):
        group.rank(0).run(total, -1, timeout=3)
    epoch = epoch_of(group)
    for use in (dist.barrier, dist.get_rank, lambda old: old.send([torch.ones(1)], 0, 0)):
        with pytest.raises(kc.RankError, match=r"no longer exists.*the cause: a call timed out"):
            group.run(lambda ctx, use=use: use(ctx.state["old"]), timeout=60)
    assert epoch_of(group) == epoch


def test_an_error_with_a_lost_peers_words_is_still_the_ranks_own(group):
    def read(ctx):
        if ctx.rank == 1:
            raise RuntimeError("Connection reset by peer: shard 7")

    epoch = epoch_of(group)
    with pytest.raises(kc.RankError, match=r"^rank 1 raised RuntimeError: .*shard 7\n\n"):
        group.run(read, timeout=60)
    assert epoch_of(group) == epoch


def test_a_collective_on_one_rank_alone_times_out_and_pairs_with_nothing(group):
    assert_sums_are_right(group)  # so that the timeout need not cover connecting
    with pytest.raises(TimeoutError, match=r"after 3 s: rank 0 had not finished"):
        group.rank(0).run(total, -1, timeout=3)
    assert_sums_are_right(group)


def test_a_call_can_time_out_or_be_cancelled_behind_another_and_that_one_cancelled(connect):
    asleep = threading.Event()
    group, other = connect(lambda *_: asleep.set()), connect()
    running = group.submit(sleep_loudly)
    assert asleep.wait(60)
    queued = group.submit(lambda ctx: ctx.state.update(ran=True))
    for client in (group, other):
        with pytest.raises(TimeoutError, match="was not run"):
            client.run(lambda ctx: ctx.state.update(ran=True), timeout=0.2)
    assert queued.cancel()
    assert running.cancel()
    assert not concurrent.futures.wait([queued, running], timeout=60).not_done
    assert group.run(lambda ctx: "ran" in ctx.state, timeout=60) == [False] * RANKS


def test_after_ctrl_c_the_same_client_goes_on(start_client):
    client = start_client("""
        import time
        try:
            group.rank(0).run(lambda ctx: (print("asleep"), time.sleep(600)))
        except KeyboardInterrupt:
            print(group.run(lambda ctx: ctx.rank, timeout=60))
    """)
    assert client.stdout.readline() == "[rank 0] asleep\n"
    client.send_signal(signal.SIGINT)
    assert output_of(client) == [str(list(range(RANKS)))]


def test_a_killed_client_does_not_hold_the_group(start_client, group):
    client = start_client("import time; group.run(lambda ctx: (print('zz'), time.sleep(600)))")
    assert "zz" in client.stdout.readline()
    client.kill()
    assert_sums_are_right(group)


def test_callers_run_their_own_modules_and_an_edit_takes_effect_at_once(start_client):
    script = """
        import pathlib, model
        print({name for _ in range(100) for name in group.run(model.name)})
        pathlib.Path("late.py").write_text("NAME = 'c'")
        print(set(group.run(model.name)))
    """
    model = "def name(ctx):\n    import late\n    return late.NAME"
    clients = [start_client(script, model=model, late=f"NAME = '{name}'") for name in "ab"]
    assert list(map(output_of, clients)) == [["{'a'}", "{'c'}"], ["{'b'}", "{'c'}"]]


def test_another_python_is_named_before_anything_is_unpickled(group):
    call = dataclasses.replace(packing.pack(print, (), {}, None, 60), payload=b"?", python="3.4")
    with pytest.raises(kc.CallRefused, match=r"client runs Python 3\.4 and the group runs"):
        group._queue().run(call)


def test_large_values_pass_and_larger_ones_are_refused(group):
    data = os.urandom(limits.MAX_ARGUMENT_BYTES - 4096)
    assert group.rank(1).run(lambda ctx, data: data[::-1], data) == data[::-1]
    with pytest.raises(kc.CallRefused, match="the limit is 32 MiB"):
        group.submit(len, data + bytes(4096))


def test_mistakes_are_explained(group):
    with pytest.raises(kc.CallRefused, match="there is no rank 3"):
        group.rank(3).run(total, 1)
    with pytest.raises(ValueError, match="no role 'trainer', only worker"):
        group.role("trainer")
    with pytest.raises(TypeError, match=r"use call\(\)"):
        group.run("total")
    with pytest.raises(TypeError, match="a Group cannot be pickled"):
        group.run(lambda ctx: group)


def test_a_broken_connection_is_reopened_between_calls_and_no_call_is_sent_twice(connect):
    def count_and_sleep(ctx):
        ctx.state["runs"] += 1
        sleep_loudly(ctx)

    def cut(*_):
        group._queue()._transport._stream.abort()

    group = connect(cut)
    group.run(lambda ctx: ctx.state.update(runs=0))
    cut()
    with pytest.raises(kc.GroupUnavailable, match="lost during this call, which may have run"):
        group.rank(0).run(count_and_sleep)
    assert group.run(lambda ctx: ctx.state["runs"], timeout=60) == [1, 0, 0]


def test_each_client_is_told_once_that_a_rank_lost_its_state(connect):
    def die_on_one(ctx):
        ctx.state["runs"] = ctx.state.get("runs", 0) + 1
        dist.barrier()
        if ctx.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return total(ctx, 1)

    caller, bystander = connect(), connect()
    caller.run(lambda ctx: ctx.state.clear())
    with pytest.raises(kc.GroupReformed, match="rank 2 failed"):
        caller.run(die_on_one, timeout=60)
    with pytest.raises(kc.GroupReformed, match=r"the cause: .*[Rr]ank 2.*was not run"):
        bystander.run(die_on_one, timeout=60)
    for client in (caller, bystander, connect()):
        assert client.run(lambda ctx: ctx.state.get("runs"), timeout=60) == [1, 1, None]
    with pytest.raises(kc.RankError, match=r"KeyError: 'runs'\n.*empty ctx.state.*[Rr]ank 2"):
        connect().run(lambda ctx: ctx.state["runs"], timeout=60)


def test_reset_frees_a_stuck_group_and_tells_all_but_its_caller(connect):
    asleep = threading.Event()
    resetter, stuck, idle = connect(), connect(lambda *_: asleep.set()), connect()
    resetter.run(lambda ctx: ctx.state.update(old=True))
    before = epoch_of(resetter)
    future = stuck.submit(sleep_loudly)
    assert asleep.wait(60)
    after = resetter.reset()
    assert isinstance(future.exception(60), kc.GroupReformed)
    with pytest.raises(kc.GroupReformed):
        idle.call("total")
    assert after > before
    for client in (resetter, stuck, idle):
        assert client.run(lambda ctx: (ctx.epoch, ctx.state)) == [(after, {})] * RANKS
    assert resetter.call("total") == [0] * RANKS
