"""The pod's agent, as a plain object that watches real processes."""

import asyncio
import os
import subprocess
import sys
import time

import pytest

from hack.waiting import wait_for
from kubecollective_worker.agent import rank_monitor
from kubecollective_worker.agent.actor import Agent, GracePeriods
from kubecollective_worker.agent.job_starter import Launch
from kubecollective_worker.agent.leftovers import until_gone
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.lease import LONG, Lease
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.host import cgroup, rundir
from kubecollective_worker.host.logs import Log
from kubecollective_worker.host.process import Process


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))
    monkeypatch.setenv("KUBECOLLECTIVE_POD_LOG", str(tmp_path / "pod-log"))
    (tmp_path / "pod-log").touch()
    processes = [subprocess.Popen(["sleep", "60"]) for _ in range(2)]
    yield processes
    for process in processes:
        process.kill()
        process.wait()


async def exit_of(agent, process):
    process.kill()
    process.wait()
    (exit,) = (await agent.heartbeat(-1)).exits
    return exit


def test_a_dead_rank_is_in_the_next_heartbeat_with_its_log_tail(ranks, tmp_path):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.watch(1, {4: ranks[0].pid, 5: ranks[1].pid})
        rundir.process_file(ranks[1].pid, "log").write_text("last line")
        exit = await exit_of(agent, ranks[1])
        assert (exit.rank, exit.log_tail) == (5, "last line")

    asyncio.run(scenario())
    assert (tmp_path / "pod-log").read_text() == "[rank 5] last line\n"


def test_nccls_warnings_reach_the_pods_log_without_the_rest_of_its_trace(ranks, tmp_path):
    warning = "pod:7:9 [0] ib.cc:99 NCCL WARN NET/IB : Got completion with error 12"

    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.heartbeat(-1)
        await agent.watch(1, {3: ranks[0].pid})
        rundir.process_file(ranks[0].pid, "trace").write_text(f"NCCL INFO Channel\n\n{warning}\n")
        await agent.kill(ranks[0].pid)
        await agent.flush_log()

    asyncio.run(scenario())
    assert (tmp_path / "pod-log").read_text() == f"[rank 3] {warning}\n"
    assert list(tmp_path.glob(f"{ranks[0].pid}.*")) == []


def test_a_late_request_for_an_epoch_that_is_over_is_ignored(ranks):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.end(3)
        await agent.watch(3, {0: ranks[0].pid})
        assert (await agent.heartbeat(-1)).epoch == 0

    asyncio.run(scenario())


def test_an_agent_that_the_kernel_is_about_to_kill_too_reports_no_rank(ranks, monkeypatch):
    class Killed(Exception):
        pass

    def killed_while_it_waits(_):
        raise Killed

    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        monkeypatch.setattr(cgroup, "kills_all_together", lambda: True)
        monkeypatch.setattr(cgroup, "oom_kills", lambda: 0)
        await agent.watch(1, {0: ranks[0].pid})
        monkeypatch.setattr(cgroup, "oom_kills", lambda: 1)
        monkeypatch.setattr(rank_monitor.time, "sleep", killed_while_it_waits)
        with pytest.raises(Killed):
            await exit_of(agent, ranks[0])
        monkeypatch.setattr(cgroup, "oom_kills", lambda: 0)

    asyncio.run(scenario())


def test_a_survivor_is_not_blamed_for_the_memory_that_killed_its_neighbour(ranks, monkeypatch):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        monkeypatch.setattr(cgroup, "kills_all_together", lambda: False)
        monkeypatch.setattr(cgroup, "oom_kills", lambda: 0)
        await agent.watch(1, {0: ranks[0].pid, 1: ranks[1].pid})
        monkeypatch.setattr(cgroup, "oom_kills", lambda: 1)
        assert (await exit_of(agent, ranks[0])).out_of_memory
        await agent.watch(2, {1: ranks[1].pid})
        assert not (await exit_of(agent, ranks[1])).out_of_memory

    asyncio.run(scenario())


@pytest.mark.usefixtures("ranks")
def test_a_job_that_loses_its_coordinator_stops_and_its_clean_exit_is_no_success():
    async def scenario():
        agent = Agent(GracePeriods(30, 30))
        info = RankInfo("worker", "gloo", 1, 0, 1, 0, 1, 0, 1, "127.0.0.1")
        script = "trap 'exit 0' TERM; echo trapped; sleep 60 & wait"
        await agent.heartbeat(-1, LONG.from_time(time.monotonic()))
        await agent.launch([info], Launch(("sh", "-c", script), Address(info.host, 1), "id", 0, 0))
        heartbeat = await agent.heartbeat(-1)
        while "trapped" not in heartbeat.log_tail:
            heartbeat = await agent.heartbeat(heartbeat.serial)
        await agent.heartbeat(-1, Lease(0, 30).from_time(heartbeat.clock))
        while not heartbeat.exits:
            heartbeat = await agent.heartbeat(heartbeat.serial)
        return [(exit.code, exit.stopped_by_agent) for exit in heartbeat.exits]

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == [(0, True)]


FIRST_STEP = """
import time
from kubecollective_worker.rank.training.tracker import Tracker
held = b"x" * (200 << 20)
Tracker(0).explicit_step(1)
time.sleep(60)
"""


@pytest.mark.usefixtures("ranks")
def test_the_first_steps_come_with_the_memory_of_the_process_that_made_them():
    job = Process([sys.executable, "-c", FIRST_STEP], os.environ)
    try:
        monitor = rank_monitor.RankMonitor(0, job.pid, Log(rundir.path() / "job.log", ""), job)
        wait_for(lambda: monitor.progress().steps, "the first step")
        assert monitor.progress().memory > 200 << 20
    finally:
        job.stop(0)


def test_a_new_agent_ends_an_earlier_one_and_its_ranks_and_no_other_process(ranks):
    earlier = (
        "import sys, time; from kubecollective_worker.agent.leftovers import Leftovers; "
        "Leftovers().record([int(sys.argv[1])]); print(flush=True); time.sleep(60)"
    )
    argv = [sys.executable, "-c", earlier, str(ranks[0].pid)]

    async def take_over():
        await Agent(GracePeriods(1, 1)).end(0)

    with subprocess.Popen(argv, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        asyncio.run(take_over())
        assert [process.poll() for process in (agent, *ranks)] == [-9, -9, None]


def test_a_process_that_does_not_die_is_named(ranks):
    with pytest.raises(FormationError, match=rf"process {ranks[0].pid} \(sleep\) of an earlier"):
        asyncio.run(until_gone(lambda: [ranks[0].pid], seconds=0.05))


@pytest.mark.parametrize("covers_actors", [True, False])
def test_a_warm_roles_ranks_die_with_a_lease_that_covers_them(ranks, covers_actors):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.watch(1, {0: ranks[0].pid})
        heartbeat = await agent.heartbeat(-1)
        await agent.heartbeat(-1, Lease(0, 1, covers_actors).from_time(heartbeat.clock))
        return (await agent.heartbeat(heartbeat.serial)).exits

    stopped = [exit.stopped_by_agent for exit in asyncio.run(scenario())]
    assert (stopped, ranks[1].poll()) == ([True] * covers_actors, None)


def test_a_pod_that_leaves_the_world_ends_only_the_ranks_of_that_epoch_or_earlier(ranks):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.watch(2, {0: ranks[0].pid})
        await agent.stop_ranks(1, save=False)
        assert ranks[0].poll() is None
        await agent.stop_ranks(2, save=False)
        assert ranks[0].poll() == -9

    asyncio.run(scenario())


@pytest.mark.usefixtures("ranks")
def test_an_order_to_start_that_comes_after_the_lease_starts_nothing(tmp_path):
    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        await agent.heartbeat(-1, Lease(0, 0))
        info = RankInfo("worker", "gloo", 1, 0, 1, 0, 1, 0, 1, "127.0.0.1")
        await agent.launch([info], Launch(("true",), Address(info.host, 1), "id", 0, 0))

    with pytest.raises(FormationError, match="after its lease"):
        asyncio.run(scenario())
    assert not list(tmp_path.glob("job-*"))
