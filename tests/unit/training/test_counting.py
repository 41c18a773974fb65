"""Steps are counted from real torch optimizers, and tracking never harms the script."""

import functools
import gzip
import io
import json
import marshal
import os
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim import optimizer as torch_optimizer

import kubecollective as kc
from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.progress import TRACKING_VARIABLE
from kubecollective_worker.host import cgroup, rundir, step_notes
from kubecollective_worker.rank.training import profiler, torch_hooks
from kubecollective_worker.rank.training import tracker as tracking
from kubecollective_worker.rank.training.counter import StepCounter
from kubecollective_worker.rank.training.profiler import ProfileError


@pytest.fixture
def track(monkeypatch, tmp_path):
    """Start a tracker for rank 0, as a new process would."""
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))
    replaced = [(torch.serialization, "_save"), (torch.serialization, "_load")]
    replaced += [
        (torch.autograd.profiler, f"_{verb}_profiler") for verb in ("prepare", "enable", "disable")
    ]
    originals = [(module, name, getattr(module, name)) for module, name in replaced]

    def track(rank=0, saved_step=0):
        for module, name, original in originals:
            monkeypatch.setattr(module, name, original)
        for kind in ("pre", "post"):
            hooks = f"_global_optimizer_{kind}_hooks"
            monkeypatch.setattr(torch_optimizer, hooks, type(getattr(torch_optimizer, hooks))())
        tracker = tracking.Tracker(rank, saved_step)
        monkeypatch.setattr(tracking, "of_process", lambda: tracker)
        torch_hooks.install(tracker)
        return tracker

    return track


def optimizer(kind=SGD):
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    return kind([parameter], lr=0.1)


def train(steps, *optimizers):
    for _ in range(steps):
        for each in optimizers:
            each.step()


def counted():
    steps = step_notes.read(0)
    return steps and (steps.resumed_at, steps.step)


def test_gradient_accumulation_and_evaluation_are_no_steps(track):
    track()
    model = torch.nn.Linear(2, 1)
    sgd = SGD(model.parameters(), lr=0.1)
    for batch in range(1, 13):
        model(torch.ones(2)).backward()
        if batch % 4 == 0:
            sgd.step()
            with torch.no_grad():
                model(torch.ones(2))
    assert counted() == (0, 3)


def test_quick_steps_share_a_note_but_only_while_a_poll_would_write_the_last(track, monkeypatch):
    def noted_after(*times, action=None):
        for clock.time.return_value in times:
            (action or sgd.step)()
        return counted()[1]

    tracker, sgd, clock = track(), optimizer(), Mock(thread_time=float)
    monkeypatch.setattr(tracking, "time", clock)
    assert noted_after(10.0, 10.01) == 2
    tracker.poll()
    assert noted_after(10.02, 10.03) == 2
    assert noted_after(10.12, 10.13) == 5
    assert noted_after(11.0, action=tracker.poll) == 6
    assert noted_after(9.0) == 7, "the clock was set back"
    assert noted_after(20.0, 20.01) == 9


def test_several_optimizers_make_one_step(track):
    track()
    train(7, optimizer(), optimizer(Adam), optimizer())
    assert counted() == (0, 7)


def test_an_optimizer_that_takes_over_counts_on(track):
    track()
    train(5, optimizer())
    train(5, optimizer())
    assert counted() == (0, 10)


def test_an_optimizer_that_calls_its_base_class_steps_once(track):
    class Clipping(SGD):
        def step(self):
            super().step()

    track()
    optimizer(SGD)  # This makes torch run the hooks in `SGD.step` too.
    train(4, optimizer(Clipping))
    assert counted() == (0, 4)


def test_a_compiled_step_is_counted_only_by_kc_step(track):
    track()
    adam = optimizer(Adam)
    step = torch.compile(lambda: adam.step(), backend="eager")
    for _ in range(4):
        step()
        kc.step()
    assert counted() == (0, 4)


def test_a_step_that_compiles_into_one_graph_still_does(track):
    class Plain(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            self.param_groups[0]["params"][0].sub_(1)

    track()
    plain = optimizer(Plain)
    torch.compile(lambda: plain.step(), backend="eager", fullgraph=True)()
    assert plain.param_groups[0]["params"][0].tolist() == [0, 0]


def test_adam_tells_the_step_that_a_checkpoint_had(track):
    train(30, earlier := optimizer(Adam))
    track(saved_step=999)
    (adam := optimizer(Adam)).load_state_dict(earlier.state_dict())
    train(2, adam)
    assert counted() == (30, 32)


@pytest.mark.parametrize(("loads", "expected"), [(True, (20, 22)), (False, (0, 2))])
def test_sgd_goes_on_from_the_last_save_if_the_script_loads_anything(track, loads, expected):
    track()
    train(20, sgd := optimizer())
    torch.save({}, file := io.BytesIO())
    train(5, sgd)
    saved_step = step_notes.read(0).saved_step
    rundir.forget_rank(0)
    track(saved_step=saved_step)
    if loads:
        torch.load(io.BytesIO(file.getvalue()))
    train(2, optimizer())
    assert counted() == expected


def test_a_count_on_the_gpu_is_waited_for_without_blocking(track):
    tracker, answers, sgd = track(), iter([None, None, 41]), optimizer()
    seen = []
    for _ in range(4):
        tracker.optimizer_step(sgd, lambda _: lambda: next(answers))
        seen.append(counted())
    assert seen == [None, None, (40, 43), (40, 44)]


def test_kc_step_replaces_the_optimizers_and_may_give_the_number(track):
    track()
    critic = optimizer()
    for _ in range(3):
        train(5, critic)
        kc.step()
    assert counted() == (0, 3)
    rundir.forget_rank(0)
    track()
    for number in range(101, 104):
        kc.step(number)
    assert counted() == (100, 103)


@pytest.mark.parametrize(
    ("number", "error"), [(-1, ValueError), (1.5, TypeError), ("3", TypeError)]
)
def test_kc_step_refuses_what_is_no_number_of_steps(number, error):
    with pytest.raises(error):
        kc.step(number)


def test_kc_step_needs_neither_a_group_nor_torch(tmp_path):
    script = (
        "import sys, kubecollective as kc; kc.step(); kc.step(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    rank = {rundir.VARIABLE: str(tmp_path), "KUBECOLLECTIVE_RANK": "3"}
    for _ in range(2):  # A second script of the same command counts on.
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | rank)
    assert marshal.loads((tmp_path / "rank-3.steps").read_bytes())[:2] == [0, 4]


def test_a_warm_rank_counts_on_until_a_call_has_a_new_optimizer(track):
    tracker, seen, sgd = track(rank=None), [], optimizer()
    train(9, sgd)
    for each in (sgd, None, sgd, optimizer()):
        with tracker.in_call(0):
            train(3 if each else 0, each)
        seen.append(counted()[1])
    assert seen == [3, 3, 6, 3]


def test_nothing_is_counted_while_a_cuda_graph_is_captured(track, monkeypatch):
    track()
    monkeypatch.setattr(cuda, "capturing", lambda: True)
    train(3, optimizer())
    assert counted() is None


def test_it_can_be_turned_off(track, monkeypatch):
    monkeypatch.setenv(TRACKING_VARIABLE, "0")
    track()
    train(3, optimizer())
    kc.step()
    assert counted() is None


@pytest.mark.parametrize("broken", ["capturing", "reserved_memory"])
def test_an_error_in_tracking_is_printed_once_and_not_raised(track, monkeypatch, capsys, broken):
    track()
    monkeypatch.setattr(cuda, broken, functools.partial(divmod, 1, 0))
    train(3, optimizer())
    assert capsys.readouterr().err.count("steps are no longer counted: ZeroDivisionError") == 1


def test_a_full_disk_only_loses_the_notes(track, tmp_path):
    tracker = track()
    rundir.rank_file(0, "steps").symlink_to("/dev/full")
    train(3, optimizer())
    assert tracker.on


def time_out(*_):
    raise TimeoutError("save now")


@pytest.mark.parametrize("handler", [time_out, functools.partial(time_out, "an argument")])
@pytest.mark.parametrize("inside", [(cuda, "reserved_memory"), (step_notes.Writer, "write")])
def test_an_exception_from_the_scripts_signal_handler_is_not_swallowed(
    track, monkeypatch, handler, inside
):
    tracker = track()
    previous = signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(*inside, lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError, match="save now"):
            train(1, optimizer())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert tracker.on


def test_a_new_adam_has_not_resumed_whatever_else_was_loaded(track):
    track(saved_step=500).checkpoint_loaded()
    train(3, optimizer(Adam))
    assert counted() == (0, 3)


def test_kc_step_in_a_compiled_function_is_counted(track):
    track()
    step = torch.compile(lambda tensor: (tensor + 1, kc.step()), backend="eager")
    for _ in range(3):
        step(torch.ones(1))
    assert counted() == (0, 3)


def test_pauses_are_no_part_of_the_step_time_or_of_the_time_in_steps():
    now, counter = 100.0, StepCounter(100.0, 1)
    for step in range(2, 101):
        now += 2 + (60 if step in (2, 50) else 0)
        counter.add(now)
    steps = counter.summary()
    assert (steps.step, steps.step_seconds, steps.training_seconds) == (100, 2, 200)
    assert (steps.began, steps.time) == (98, now)


class Request(threading.Thread):
    """A request for a profile, as the probe's thread makes it."""

    def __init__(self, tracker, seconds, patience=30):
        super().__init__()
        self.profiler, self.arguments, self.result = tracker.profiler, (seconds, patience), None
        self.start()

    def run(self):
        try:
            self.result = self.profiler.record(*self.arguments)
        except ProfileError as error:
            self.result = str(error)

    def until_done(self, work):
        while self.is_alive():
            work()
        return self.result


def until_recording(sgd):
    while not torch.autograd._profiler_enabled():
        sgd.step()


def test_a_profile_has_whole_steps_and_leaves_the_profiler_off(track):
    file = Request(track(), 0.01).until_done(optimizer().step)
    names = {
        event.get("name") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    }
    assert {"Optimizer.step#SGD.step", "aten::add_"} <= names
    assert not torch.autograd._profiler_enabled()


def test_a_profile_of_a_rank_that_makes_no_step_says_so(track):
    request = Request(track(), 1, patience=0.01)
    request.join()
    assert "ended no step" in request.result
    train(2, optimizer())
    assert not torch.autograd._profiler_enabled()


def test_a_profile_ends_even_if_no_further_step_does(track):
    request = Request(track(), 0.5, patience=2)
    until_recording(optimizer())
    assert request.until_done(lambda: request.join(0.05)).suffix == ".gz"
    assert not torch.autograd._profiler_enabled()


def test_the_scripts_own_profiler_goes_first(track):
    tracker, sgd = track(), optimizer()
    ours = Request(tracker, 60)
    until_recording(sgd)
    with torch.profiler.profile() as theirs:
        assert ours.until_done(lambda: ours.join(0.05)).suffix == ".gz"
        late = Request(tracker, 1)
        assert (
            late.until_done(lambda: (sgd.step(), late.join(0.05)))
            == "the script runs a profiler of its own"
        )
    assert any("Optimizer.step" in event.name for event in theirs.events())


def test_a_profiler_that_is_never_prepared_goes_first_too(track):
    ours = Request(track(), 60)
    until_recording(optimizer())
    with torch.autograd.profiler.emit_itt():
        assert ours.until_done(lambda: ours.join(0.05)).suffix == ".gz"


def test_a_forked_child_does_not_go_on_recording(track):
    ours = Request(track(), 60)
    until_recording(optimizer())
    if not (child := os.fork()):
        os._exit(torch.autograd._profiler_enabled())
    assert os.waitpid(child, 0)[1] == 0
    ours.join()


@pytest.mark.parametrize("stepping", [True, False])
def test_a_profile_ends_early_when_memory_grows(track, monkeypatch, stepping):
    monkeypatch.setattr(cgroup, "free_memory", lambda: 12 << 20)
    ours, sgd = Request(track(), 3600), optimizer()
    until_recording(sgd)
    work = sgd.step if stepping else lambda: torch.ones(1) + 1
    assert ours.until_done(work).stat().st_size < profiler.GROWTH_BYTES[0]
