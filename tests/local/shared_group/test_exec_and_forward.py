"""`exec` and `forward`, which reach into one rank's pod."""

import http.server
import json
import os
import shlex
import socket
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pexpect
import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import processes

EXEC = ["kubectl-collective", "exec", "warm", "-r", "2"]


@pytest.fixture
def sleepers(local_group):
    return lambda: list(processes(local_group.folder).values()).count("sleep 619")


def test_exec_has_the_ranks_environment_and_folder_and_passes_all_streams(group):
    folder = group.rank(2).run(lambda ctx: os.getcwd())
    data = os.urandom(3 << 20)
    script = 'cat; echo "$RANK $(pwd) $1 ${PYTHONBREAKPOINT-}" >&2; exit 7'
    command = [*EXEC, "--", "sh", "-c", script, "-", "$(a b)"]
    done = subprocess.run(command, input=data, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.decode()) == (7, f"2 {folder} $(a b) \n")
    assert done.stdout == data


def test_exec_ends_its_processes_with_the_connection_though_input_is_unread(sleepers):
    script = "trap '' TERM HUP; setsid sleep 619 & sleep 619"
    with (
        open("/dev/zero") as endless,
        subprocess.Popen([*EXEC, "--", "sh", "-c", script], stdin=endless) as plugin,
    ):
        try:
            wait_for(lambda: sleepers() == 2, "the command to start")
        finally:
            plugin.kill()
    wait_for(lambda: sleepers() == 0, "its processes to end")


def test_exec_without_bash_opens_sh_and_leaves_no_child_behind(group, sleepers):
    def set_path(ctx, path):
        before, os.environ["PATH"] = os.environ["PATH"], path
        return before

    path = group.rank(2).run(set_path, "/nowhere")
    try:
        typed = f"PATH={shlex.quote(path)}; sleep 619 & echo $0; exit 5"
        done = subprocess.run(EXEC, input=typed, capture_output=True, text=True, timeout=60)
    finally:
        group.rank(2).run(set_path, path)
    assert (done.returncode, done.stdout, sleepers()) == (5, "/bin/sh\n", 0)


def test_exec_in_a_terminal_is_a_shell_with_resizing_and_ctrl_c(sleepers):
    with pexpect.spawn(EXEC[0], EXEC[1:], dimensions=(30, 100), timeout=60) as terminal:
        terminal.sendline("stty size")
        terminal.expect_exact("30 100")
        terminal.setwinsize(40, 90)
        terminal.sendline('until [ "$(stty size)" = "40 90" ]; do sleep 0.05; done; sleep 619')
        wait_for(sleepers, "the shell to see the new size")
        terminal.sendintr()
        wait_for(lambda: not sleepers(), "Ctrl-C to end the command")
        terminal.sendline("exit $((RANK + 1))")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 3


@pytest.fixture
def server():
    """A local group's pods share this loopback address. It answers only eight requests at once."""
    together = threading.Barrier(8, timeout=60)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/alone":
                together.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode() * 100_000)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening.server_port
        listening.shutdown()


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read()


def test_forward_carries_many_connections_at_once_until_its_block_ends(group, server):
    paths = [f"/{number}" for number in range(8)]
    with group.forward(server, rank=1) as url, ThreadPoolExecutor(8) as pool:
        assert url.startswith("http://127.0.0.1:")
        pages = list(pool.map(get, [url + path for path in paths]))
    assert pages == [path.encode() * 100_000 for path in paths]
    with pytest.raises(OSError, match="refused"):
        get(url)


def test_the_forward_command_prints_its_url(local_group, server):
    command = ["kubectl-collective", "forward", "warm", f":{server}", "-o", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as plugin:
        try:
            assert get(json.loads(plugin.stdout.readline())["url"] + "/alone")[:6] == b"/alone"
        finally:
            plugin.kill()


def test_forward_says_what_is_wrong(group, server, capsys):
    for error, words, port, options in [
        (ValueError, "from 1 to 65535", 70_000, {}),
        (ValueError, "already at", server, {"local_port": server}),
        (kc.Error, "no rank 9", server, {"rank": 9}),
        (kc.Error, "in use. Choose another local port", 6006, {"local_port": server}),
    ]:
        with pytest.raises(error, match=words), group.forward(port, **options):
            pass
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with group.forward(silent.getsockname()[1]) as url, pytest.raises(ConnectionError):
            get(url)
    assert "on rank 0, nothing answers on localhost:" in capsys.readouterr().err
