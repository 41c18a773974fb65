"""`top`, `history`, `list`, a merged profile and the metrics, from figures that are made up."""

import gzip
import io
import json

import prometheus_client
import pytest
from rich.console import Console

from kubecollective.client.profiles import Profile
from kubecollective.client.progress import RankProgress
from kubecollective.plugin import figures, history, listing, top
from kubecollective_operator.controller.group_index import GroupIndex
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_worker.contracts.protocol import StallReport, StragglerReport
from tests.unit.training.test_history import Job


@pytest.fixture
def job():
    job = Job()
    job.train(startup=10, from_step=0, steps=50, pauses=20)
    job.fail(after=30)
    job.restart()
    job.train(startup=10, from_step=40, steps=60)
    slow = StragglerReport(3, "pod-1", "node-1", 0.22, job.world.now, "[bold]data.py:88")
    job.report(step=100, step_seconds=2, waiting=0.18, memory=1 << 30, straggler=slow)
    return job


def printed(show, width=80, height=24):
    console = Console(
        file=io.StringIO(),
        width=width,
        height=height,
        force_terminal=True,
        no_color=True,
        record=True,
    )
    show(console)
    return console.export_text().splitlines()


def ranks(count, slow=3):
    return [
        RankProgress(
            *("worker", n, f"demo-worker-worker-{n // 8:05}", f"node-{n // 8}", 8120, 2.0),
            *(0.0 if n == slow else 0.4, 0.5, 9 << 30, 70 << 30, n == slow),
        )
        for n in range(count)
    ]


@pytest.mark.parametrize("count", [4, 19, 512, 4096])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60)])
def test_top_fits_the_terminal_and_always_shows_the_straggler(job, count, width, height):
    view = top.View(job.world.group, ranks(count))
    lines = printed(lambda console: console.print(top.render(view, console)), width, height)
    assert len(lines) < height and max(map(len, lines)) <= width
    assert lines[1].startswith("Step 8,120, 2.00 s each, goodput ")
    assert "[bold]data.py:88" in " ".join(lines)
    assert ["3", "8,120", "2.00", "s", "0", "ms", "9.0", "GiB", "70.0", "GiB"] in [
        line.split()[:10] for line in lines
    ]
    assert "".join(lines).count("█") == (count > height - 8)


def test_top_once_lists_every_rank(job):
    view = top.View(job.world.group, ranks(512))
    lines = printed(lambda console: console.print(top.listing(view)), width=200)
    assert [line.split()[0] for line in lines[-512:]] == list(map(str, range(512)))


def test_top_takes_the_step_time_from_the_ranks_that_know_theirs(job):
    late = RankProgress("worker", 1, "pod", "node", step=1)
    view = top.View(job.world.group, [*ranks(1), late])
    lines = printed(lambda console: console.print(top.render(view, console)))
    assert lines[1].startswith("Step 8,120, 2.00 s each")


def test_top_says_what_to_do_about_a_loop_with_no_steps(job):
    view = top.View(job.world.group, [RankProgress("worker", 0, "pod", "node", memory=1 << 28)])
    lines = printed(lambda console: console.print(top.render(view, console)))
    assert "kc.step()" in lines[1]
    assert lines[-1].split() == ["0", "-", "-", "-", "256", "MiB", "node", "pod"]


def test_history_has_each_attempt_on_one_scale_and_sums_to_the_whole(job):
    group = job.world.group
    lines = printed(lambda console: history.show(group, history.timelines(group, ""), console))
    assert lines[0].endswith(f"goodput {group.status.progress.goodput_percent}%")
    assert " ".join(lines[3].split()).endswith("0 to 50 RankDied, rank 1 61.5 s")
    assert " ".join(lines[4].split()).endswith("- 40 to 100 running")
    first, second = lines[6:8]
    assert [first.count(mark) for mark in "▓█=x-"] == pytest.approx([3, 21, 5, 5, 8], abs=1)
    assert len(first) == len(second) - len(second[3:].lstrip()) <= len(second) <= 80
    assert sum(int(line.split()[-1][:-1]) for line in lines[10:]) == pytest.approx(100, abs=2)


def test_list_has_the_training_and_what_is_wrong(job):
    document = json.loads(job.world.group.model_dump_json(by_alias=True, exclude_none=True))
    empty = {"metadata": {"name": "new", "namespace": "other"}, "spec": {"workers": [{}]}}
    lines = printed(lambda console: listing.show([document, empty], True, console), width=140)
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "team demo Ready 4/4 100 2.00 s 69% 1 - rank 3 on node-1 is 22% slower",
        "other new Pending 0/0 - - - 0 -",
    ]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0042, "4.2 ms"), (0.9996, "1.00 s"), (99.97, "1m40s"), (7199, "1h59m"), (2e5, "2d07h")],
)
def test_durations(seconds, text):
    assert figures.duration(seconds) == text


def trace(base):
    events = [
        {"ph": "M", "name": "process_labels", "pid": 7, "tid": 0, "args": {"labels": "CPU"}},
        {"ph": "M", "name": "process_labels", "pid": 0, "tid": 0, "args": {"labels": "GPU 0"}},
        {"ph": "M", "name": "process_labels", "pid": 1, "tid": 0, "args": {"labels": "GPU 1"}},
        {"ph": "X", "name": "launch", "pid": 7, "tid": 7, "ts": 10, "dur": 1},
        {"ph": "s", "name": "ac2g", "pid": 7, "tid": 7, "ts": 10, "id": 5},
        {"ph": "f", "name": "ac2g", "pid": 0, "tid": 3, "ts": 12, "id": 5},
        {"ph": "X", "name": "PyTorch Profiler", "pid": "Spans", "tid": "x", "ts": 0, "dur": 9},
    ]
    return gzip.compress(json.dumps({"baseTimeNanoseconds": base, "traceEvents": events}).encode())


def test_ranks_whose_pods_use_the_same_numbers_stay_apart_in_a_profile_on_one_clock(tmp_path):
    Profile("worker", {0: trace(10**18), 9: trace(10**18 + 5000)}).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    assert sorted(names.values()) == ["rank 0 CPU", "rank 0 GPU 0", "rank 9 CPU", "rank 9 GPU 0"]
    launches = [(names[e["pid"]], e["ts"]) for e in events if e["ph"] == "X"]
    assert launches == [("rank 0 CPU", 10), ("rank 9 CPU", 15)]
    flows = [each["id"] for each in events if "id" in each]
    assert flows[0] == flows[1] != flows[2] == flows[3]


def test_a_group_has_metrics_on_the_leader_for_as_long_as_it_runs(job):
    index = GroupIndex()

    def scraped(leading=True):
        index.update(GroupKey("team", "demo"), {"status": job.world.status.to_dict()})
        index.publish_metrics(leading)
        samples = (s for family in prometheus_client.REGISTRY.collect() for s in family.samples)
        own = (s for s in samples if s.labels == {"group_namespace": "team", "group": "demo"})
        return {each.name.removeprefix("kubecollective_group_"): each.value for each in own}

    assert scraped() == {
        "step": 100,
        "step_seconds": 2,
        "waiting_ratio": 0.18,
        "memory_bytes": 1 << 30,
        "goodput_ratio": 0.69,
        "straggler_slowdown_ratio": 0.22,
        "no_progress": 0,
    }
    assert scraped(leading=False) == {}
    job.report(step=100, stall=StallReport(job.world.now, "No rank moves"))
    assert (scraped()["no_progress"], scraped()["straggler_slowdown_ratio"]) == (1, 0)
    job.finish()
    assert scraped() == {}
