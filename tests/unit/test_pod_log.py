"""The pod's log may be read slowly, or not at all."""

import asyncio
import os
import re
import sys
import tracemalloc

import pytest

from kubecollective_worker.agent import pod_log
from kubecollective_worker.agent.actor import Agent, GracePeriods
from kubecollective_worker.agent.job_starter import Launch
from kubecollective_worker.contracts.lease import LONG
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.saved_logs import attempt_heading
from kubecollective_worker.host import rundir

LINES = 320_000
PREFIXED_LINE_BYTES = len("[rank 0] ") + 100
FLOOD = f"for i in range({LINES // 1000}): print(('z' * 99 + '\\n') * 1000, end='')\nprint('end')"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))
    reading, writing = os.pipe()
    monkeypatch.setenv("KUBECOLLECTIVE_POD_LOG", f"/proc/self/fd/{writing}")
    with open(reading, "rb") as reader, open(writing):
        yield reader


def flood_and_then_read(reader):
    """Returns the job's exit, the agent's peak of memory, and the bytes and notes in the log."""

    def read():
        size, notes = 0, []
        for line in iter(reader.readline, b"[rank 0] end\n"):
            size += len(line)
            notes += re.findall(rb"\((\d+) bytes are left out", line)
        return size, notes

    async def scenario():
        agent = Agent(GracePeriods(1, 1))
        heartbeat = await agent.heartbeat(-1)
        info = RankInfo("worker", "gloo", 1, 0, 1, 0, 1, 0, 1, "127.0.0.1")
        command = (sys.executable, "-c", FLOOD)
        await agent.heartbeat(-1, LONG.from_time(heartbeat.clock))
        await agent.launch([info], Launch(command, Address(info.host, 1), "id", 0, 0))
        tracemalloc.start()
        try:
            while not heartbeat.exits:
                heartbeat = await agent.heartbeat(heartbeat.serial, LONG.from_time(heartbeat.clock))
            await agent.heartbeat(heartbeat.serial)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        return heartbeat.exits[0], peak, *await asyncio.to_thread(read)

    return asyncio.run(scenario())


def test_heartbeats_go_on_while_nothing_is_read_and_the_backlog_is_whole_and_not_in_memory(reader):
    exit, peak, size, notes = flood_and_then_read(reader)
    assert (exit.code, size, notes) == (
        0,
        len(attempt_heading(1)) + LINES * PREFIXED_LINE_BYTES,
        [],
    )
    assert peak < 4 << 20


def test_a_backlog_beyond_its_limit_loses_its_oldest_part_and_the_log_says_so(reader, monkeypatch):
    monkeypatch.setattr(pod_log, "MAX_BACKLOG_BYTES", 1 << 20)
    _, _, size, notes = flood_and_then_read(reader)
    assert size < 2 << 20
    assert sum(map(int, notes)) > LINES * 100 - size
