"""torch's timeout is lifted only for a real breakpoint, and the agent enforces it instead."""

import os
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from hack.waiting import wait_for
from kubecollective_worker.agent.lifted_waits import LiftedWaits
from kubecollective_worker.host import procfs, prompt_sockets, rundir
from kubecollective_worker.process_groups import timeouts

MINUTE = timedelta(minutes=1)


@pytest.fixture
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        (b"\xef\xbb\xbfbreakpoint()\r\n", True),
        (b"if name == '#1': breakpoint()", True),
        (b"# breakpoint()", False),
        (b'"""Call\nbreakpoint() here."""', False),
        (b"def breakpoint(self): curve.breakpoint(3)", False),
        (b"\xff\0breakpoint(", False),
    ],
)
def test_only_a_call_of_the_builtin_is_a_breakpoint(source, calls):
    assert timeouts.calls_breakpoint(source) is calls


class Group:
    """A process group that is its own backend."""

    _device_types = ("cpu",)

    def __init__(self, name, timeout):
        self.name, self.options = lambda: name, SimpleNamespace(_timeout=timeout)

    def _get_backend(self, _):
        return self

    def set_timeout(self, timeout):
        self.options._timeout = timeout


@pytest.mark.parametrize(
    ("backend", "records", "has_probe", "own", "expected"),
    [
        ("gloo", "2000", True, MINUTE, timeouts.LIFTED),
        ("gloo", "2000", True, timedelta(days=30), timedelta(days=30)),
        ("gloo", "0", True, MINUTE, MINUTE),
        ("gloo", "2000", False, MINUTE, MINUTE),
        ("mpi", "2000", True, MINUTE, MINUTE),
    ],
)
def test_a_timeout_stays_where_the_agent_would_see_no_hang(
    run_folder, monkeypatch, backend, records, has_probe, own, expected
):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", records)
    if has_probe:
        rundir.process_file(os.getpid(), "sock").touch()
    timeouts.lift(group := Group(backend, own))
    assert group.options._timeout == expected


def test_each_lifted_group_of_each_process_is_timed_by_itself():
    def answer(**pending):
        return {"pending": pending, "lifted": {"a": 60, "b": 60}}

    waits = LiftedWaits()
    assert waits.overdue_seconds({1: answer(a=0), 2: answer(a=5, b=0, c=0)}, 0) == 0
    assert waits.overdue_seconds({1: answer(a=1), 2: answer(a=6, b=0, c=0)}, 59) == 0
    assert waits.overdue_seconds({1: answer(a=2), 2: None}, 60) == 0
    assert waits.overdue_seconds({1: answer(a=3), 2: answer(a=7, b=0, c=0)}, 61) == 61
    assert waits.overdue_pid == 2
    assert waits.overdue_seconds({1: answer(a=3), 2: answer(b=1, c=0)}, 62) == 0


def test_a_process_that_was_killed_at_its_prompt_no_longer_waits(run_folder):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        rundir.process_file(child.pid, "prompt-3").touch()
        assert prompt_sockets.waiting_ranks() == (3,)
        child.kill()
        wait_for(lambda: procfs.state(child.pid) == "dead", "a zombie")
        assert prompt_sockets.waiting_ranks() == ()
