"""A script's debugger, driven through its socket. pdb differs in each version of Python."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from hack import paths
from hack.waiting import wait_for
from kubecollective_worker.contracts.tunnels import encode_message, read_message
from kubecollective_worker.host import rundir

SCRIPT = """
def inner(x):
    breakpoint()
    y = x + 1
    z = y + 1
    return z

print(inner(1))
"""
POST_MORTEM = """
from kubecollective_worker.rank.debugger import PostMortem

def inner(x):
    return 1 / x

with PostMortem():
    inner(0)
"""


@pytest.fixture
def start(tmp_path):
    runtime = paths.ROOT / "worker_image"
    variables = {
        "PYTHONPATH": f"{runtime}/kubecollective_worker/rank/site:{runtime}",
        "PYTHONBREAKPOINT": "",
        "ROLE_NAME": "worker",
        "KUBECOLLECTIVE_RANK": "3",
        "KUBECOLLECTIVE_DEBUG_RANK": "worker/3",
        rundir.VARIABLE: ".",  # The path of a socket must be short.
    }
    with contextlib.ExitStack() as stack:

        def start(script):
            (tmp_path / "train.py").write_text(script)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, "train.py"]
            process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert "kubectl collective debug" in process.stderr.readline()
            return process

        yield start


@pytest.fixture
def attach(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def attach():
            (path,) = wait_for(lambda: list(tmp_path.glob("*.prompt-3")), "the rank's socket")
            client = Client(stack.enter_context(socket.socket(socket.AF_UNIX)))
            client.socket.settimeout(60)
            client.socket.connect(path.name)
            return client

        yield attach


class Client:
    def __init__(self, connection):
        self.socket = connection

    def shown(self):
        """The text up to the next prompt, or None if the rank has closed the connection."""
        text = ""
        with contextlib.suppress(ConnectionError):
            while "prompt" not in (message := read_message(self.socket.recv)):
                text += message.get("text", "")
            return text

    def type(self, line):
        self.socket.sendall(encode_message({"line": line}))
        return self.shown()


def test_a_second_client_takes_over_and_a_breakpoint_keeps_it_attached(start, attach, tmp_path):
    script = start(SCRIPT)
    first = attach()
    assert "inner()" in first.shown()
    assert first.type("x = 10") == ""
    second = attach()
    assert (first.shown(), "inner()" in second.shown()) == (None, True)
    second.type("break 6")
    assert "-> return z" in second.type("continue")
    assert second.type("p z") == "12\n"
    assert "NameError" in second.type("typo")
    assert second.type("continue") is None
    assert (script.wait(60), script.stdout.read()) == (0, "12\n")
    assert not list(tmp_path.glob("*.prompt-*"))


def test_stepping_ends_with_the_script(start, attach):
    script, client = start(SCRIPT), attach()
    client.shown()
    places = list(iter(lambda: client.type("next"), None))
    assert all("train.py" in place for place in places)
    assert "<module>" in places[-1]
    assert script.wait(60) == 0


def test_quitting_fails_the_script(start, attach):
    script, client = start(SCRIPT), attach()
    client.shown()
    assert client.type("quit") is None
    assert script.wait(60) == 1
    assert "BdbQuit" in script.stderr.read()


def test_the_exception_goes_on_after_its_post_mortem(start, attach):
    script, client = start(POST_MORTEM), attach()
    assert "-> return 1 / x" in client.shown()
    assert "-> inner(0)" in client.type("up")
    assert client.type("quit") is None
    assert script.wait(60) == 1
    assert script.stderr.read().endswith("ZeroDivisionError: division by zero\n")
