"""A local group listens only on loopback, needs no privilege, and never outlives its caller."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hack import paths
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.local_groups import operator_pid, processes, send_signal

#: A namespace in which the host has an outer address, on a link whose both ends are inside.
WITH_OUTER_ADDRESS = (
    *(sys.executable, "-m", "hack.isolated", "sh", "-c"),
    """ip link add near type veth peer name far && ip link set far up && ip link set near up &&
    ip address add 10.200.0.1/24 dev near && ip route add default dev near &&
    unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER && exec "$@" """,
    "-",
)
UNPRIVILEGED = ("unshare", "--map-user=1000", "--map-group=1000")
JOB = """
import signal, subprocess, time, torch
def save(*_):
    print("saved a checkpoint")
signal.signal(signal.SIGTERM, save)
subprocess.Popen(["sleep", "600"], start_new_session=True)
torch.distributed.init_process_group("gloo")
print("training")
time.sleep(600)
"""
CALLER = """
import os, sys, time, kubecollective as kc
def own_group(ctx):
    import tempfile, torch
    tempfile.mkstemp()
    torch.distributed.init_process_group("gloo", "tcp://localhost:29500", rank=0, world_size=1)
kc.local({"workers": [{"defaultProcessGroup": False}]}).run(own_group)
if not (child := os.fork()):
    time.sleep(600)
print(child, flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def scratch():
    """Stands for the host's /tmp. Its path is short enough to hold a group."""
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def start(scratch):
    started = []

    def start(*command):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"TMPDIR": str(scratch), "GLOO_SOCKET_IFNAME": "near"}
        environment["RES_OPTIONS"] = "attempts:0"  # No name server would answer torch's store.
        started.append(subprocess.Popen(command, env=environment, cwd=paths.ROOT, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def listening_addresses(pid):
    """Of all TCP sockets in the process's network namespace."""
    found = set()
    for table in ("tcp", "tcp6"):
        for row in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
            if row[3] == "0A":
                words = re.findall(".{8}", row[1].partition(":")[0])
                address = ipaddress.ip_address(b"".join(bytes.fromhex(w)[::-1] for w in words))
                found.add(str(getattr(address, "ipv4_mapped", None) or address))
    return found


def read_from_both_ranks(process, text):
    waiting = {f"[rank {rank}] {text}\n" for rank in range(2)}
    while waiting:
        line = process.stdout.readline()
        assert line, f"the output ended without {waiting}"
        waiting.discard(line)


def leftovers(scratch):
    """A function that lists what is left of the group that runs in `scratch` now."""
    (folder,) = scratch.iterdir()
    pids = [operator_pid(folder), *processes(folder)]
    assert len(pids) > 10
    return lambda: [pid for pid in pids if not procfs.gone(pid)] + list(scratch.iterdir())


def test_a_listener_on_every_interface_would_be_seen(start):
    listen = "import socket; s = socket.create_server(('', 0)); print(flush=True); input()"
    listener = start(*WITH_OUTER_ADDRESS, sys.executable, "-c", listen)
    listener.stdout.readline()
    assert listening_addresses(listener.pid) == {"0.0.0.0"}


def test_a_job_listens_only_on_loopback_and_ctrl_c_lets_it_save_and_leaves_nothing(
    start, scratch, request
):
    shared = set(os.listdir("/dev/shm"))
    plugin = start(*WITH_OUTER_ADDRESS, "kubectl-collective", "local", "-f", "-")
    role = {"replicas": 2, "command": ["python", "-c", JOB]}
    spec = {"workers": [role], "timeouts": {"teardownSeconds": 600}}
    manifest = {"apiVersion": "kubecollective.io/v1alpha1", "kind": "CollectiveGroup"}
    json.dump(manifest | {"metadata": {"name": "job"}, "spec": spec}, plugin.stdin)
    plugin.stdin.close()
    read_from_both_ranks(plugin, "training")
    assert listening_addresses(plugin.pid) == {"127.0.0.1"}

    left = leftovers(scratch)
    its_shared_memory = os.open(f"/proc/{plugin.pid}/root/dev/shm", os.O_RDONLY)  # outlives it
    request.addfinalizer(lambda: os.close(its_shared_memory))
    plugin.send_signal(signal.SIGINT)
    read_from_both_ranks(plugin, "saved a checkpoint")
    plugin.send_signal(signal.SIGINT)  # The ranks would take all of their five minutes.
    assert plugin.wait(60) == 130
    assert left() == []
    assert set(os.listdir(its_shared_memory)) <= shared


@pytest.mark.parametrize("end", ["exit", "SIGKILL"])
def test_an_unprivileged_callers_end_leaves_nothing_though_its_fork_lives_on(start, scratch, end):
    caller = start(*WITH_OUTER_ADDRESS, *UNPRIVILEGED, sys.executable, "-c", CALLER)
    fork = int(caller.stdout.readline())
    try:
        left = leftovers(scratch)
        assert left()
        assert listening_addresses(caller.pid) == {"127.0.0.1"}
        if end == "exit":
            caller.stdin.close()
            assert (caller.wait(), left()) == (0, [])
        else:
            caller.kill()
            wait_for(lambda: not left(), "the group to go")
    finally:
        send_signal("KILL", fork)


def test_a_job_that_fails_for_good_is_explained_and_is_an_error(tmp_path):
    (tmp_path / "group.yaml").write_text("""
        apiVersion: kubecollective.io/v1alpha1
        kind: CollectiveGroup
        metadata: {name: doomed}
        spec:
          image: registry.example/sft:1
          recovery: {failOnExitCodes: [42]}
          workers: [{command: [sh, -c, "pwd; exit 42"], resources: {limits: {cpu: 1}}}]
    """)
    done = subprocess.run(
        ["kubectl-collective", "local", "-f", "group.yaml", "-o=json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    line = {"role": "worker", "rank": 0, "pod": "doomed-worker-1", "text": str(tmp_path)}
    assert json.loads(done.stdout.splitlines()[-1]) == line
    assert done.stderr.count("warning:") == 1
    assert "ignored: spec.image, spec.workers[0].resources\n" in done.stderr
    assert "error: group doomed has failed: FatalExitCode: Rank 0 in pod" in done.stderr


def test_the_demo_trains_heals_and_names_the_dead_rank():
    command = [sys.executable, "-m", "hack.demo_local"]
    printed = subprocess.check_output(command, cwd=paths.ROOT, text=True)
    assert printed.count("got [3, 3]") == 2
    assert "[rank 0] step 9 loss" in printed
    assert "RankDied (role worker, rank 1" in printed
