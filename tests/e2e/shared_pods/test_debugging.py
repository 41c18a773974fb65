"""The debugger, `exec` and `forward` through a real port-forward, to a pod's own loopback."""

import contextlib
import io
import sys
import urllib.request

import pytest

from tests.plugin_processes import Plugin


@pytest.fixture
def plugin(home, tmp_path):
    with contextlib.closing(Plugin(["kubectl", "collective", "-n", home], tmp_path)) as plugin:
        yield plugin


def test_a_breakpoint_prompts_while_a_peer_waits_in_a_collective(group, monkeypatch):
    def step(ctx):
        import torch

        total = torch.zeros(1)
        if ctx.rank == 1:
            breakpoint()
        torch.distributed.all_reduce(total)
        return total.item()

    monkeypatch.setattr(sys, "stdin", io.StringIO("total += 7\nc\n"))
    assert set(group.run(step)) == {7}


def test_forward_reaches_a_server_that_exec_has_started(group, plugin):
    server = ["python", "-u", "-m", "http.server", "--bind=127.0.0.1", "--directory=/etc", "6006"]
    shell = plugin.start("exec", group.name, "-r", "1", "--", *server)
    assert "Serving HTTP" in shell.stdout.readline()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with group.forward(6006, rank=1) as url, opener.open(f"{url}/hostname", timeout=60) as page:
        hostname = page.read().decode().strip()
    assert hostname == group.rank(1).run(lambda ctx: __import__("socket").gethostname())
