"""A warm group's steps, profile and standard error, while a call or a command runs."""

import json
import sys

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import plugin


@pytest.fixture
def group(local_group):
    with kc.connect() as client:
        yield client


def train_until(ctx, file):
    import os

    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer, steps, done = torch.optim.SGD(model.parameters(), lr=0.1), 0, torch.zeros(1)
    while not done:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        steps += 1
        torch.distributed.all_reduce(done.fill_(os.path.exists(file)))
    return steps


def test_progress_and_a_profile_answer_while_a_call_runs(group, local_group, tmp_path):
    running = group.submit(train_until, str(tmp_path / "done"))
    wait_for(lambda: all(rank.step for rank in group.progress()), "steps on every rank")
    trace = tmp_path / "trace.json"
    try:
        said = plugin(local_group, "profile", "--seconds=0.05", "-r2", f"--file={trace}")
    finally:
        (tmp_path / "done").touch()
    assert said.startswith(f"{trace} has rank 2.")
    events = json.loads(trace.read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == {"rank 2 CPU"}
    assert any(event["name"] == "Optimizer.step#SGD.step" for event in events)
    steps = running.result(60)
    wait_for(lambda: [rank.step for rank in group.progress()] == steps, "the last step")


def test_the_steps_of_a_command_are_counted_too(group, local_group, tmp_path):
    script = "import kubecollective as kc; kc.step(7001); kc.step(7002)"
    plugin(local_group, "run", f"--folder={tmp_path}", "--", sys.executable, "-c", script)
    wait_for(lambda: {rank.step for rank in group.progress()} == {7002}, "the command's steps")
    assert [row["step"] for row in json.loads(plugin(local_group, "top", "-ojson"))] == [7002] * 3


def test_standard_error_stays_standard_error(group, local_group, tmp_path, capfd):
    def both(ctx):
        import sys

        print("out")
        print("err", file=sys.stderr)

    group.rank(1).run(both)
    assert capfd.readouterr() == ("[rank 1] out\n", "[rank 1] err\n")
    script = '[ "$RANK" != 2 ] || { echo out; echo err >&2; }'
    out = plugin(local_group, "run", f"--folder={tmp_path}", "--", "sh", "-c", script)
    assert (out, capfd.readouterr().err) == ("[rank 2] out\n", "[rank 2] err\n")


def test_a_tqdm_bar_shows_its_latest_state(local_group, tmp_path):
    def show_and_wait(ctx, file):
        import os
        import time

        from tqdm import tqdm

        with tqdm(total=10, mininterval=0) as bar:
            bar.update(7)
            while not os.path.exists(file):
                time.sleep(0.01)

    lines = []
    with kc.connect(output=lambda _, line: lines.append(line)) as group:
        running = group.rank(0).submit(show_and_wait, str(tmp_path / "seen"))
        wait_for(lambda: lines and "7/10" in lines[-1], "the bar's latest state")
        (tmp_path / "seen").touch()
        running.result(60)
