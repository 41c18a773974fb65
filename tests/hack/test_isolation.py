"""A machine boots only when the host is out of its reach. No kubelet starts in these tests."""

import json
import subprocess
from pathlib import Path

import pytest

from hack.cluster import cgroups, mounts, selfcheck
from hack.cluster.layout import StateFolder
from hack.cluster.machine import Machine
from hack.once import digest
from hack.waiting import wait_for

pytestmark = pytest.mark.usefixtures("root_on_linux")

BOOT = """
    import json, os, sys
    from pathlib import Path
    from hack.cluster import boot, sandbox
    from hack.cluster.layout import StateFolder
    from hack.cluster.machine import Machine

    {fault}
    boot.isolate(Machine(StateFolder(Path(sys.argv[1])), "node1"))
    print(json.dumps({{
        "pid": os.getpid(),
        "hostname": os.uname().nodename,
        "cgroups": Path("/proc/self/cgroup").read_text().splitlines(),
        "top": os.listdir("/sys/fs/cgroup"),
        "writable": [p for p in ("vm/swappiness", "net/ipv4/ip_forward")
                     if not os.statvfs("/proc/sys/" + p).f_flag & os.ST_RDONLY],
    }}))
"""


def version2_parents():
    """On a hybrid host this hierarchy is real, though it has no controllers to hand down."""
    table = [mount for mount in mounts.table() if mount.kind == "cgroup2"]
    if not table:
        pytest.skip("this host has no cgroup v2 hierarchy")
    everywhere = cgroups.own_parents()
    if not everywhere[0].controllers:
        return everywhere
    return cgroups.parents(Path("/proc/self/cgroup").read_text(), table, needed=frozenset())


@pytest.fixture
def boot(tmp_path, run_python):
    state = StateFolder(tmp_path)
    machine = Machine(state, "node1")
    machine.home.mkdir()
    state.config.mkdir()
    (state.config / "resolv.conf").touch()

    def boot(parents, fault=""):
        subtree = [parent.child(f"kubecollective-{digest(str(tmp_path))}") for parent in parents]
        cgroups.save(subtree, state.cgroups)
        for cgroup in subtree:
            cgroups.create(cgroup)
            cgroups.delegate_controllers(cgroup)
        return run_python(BOOT.format(fault=fault), tmp_path)

    yield boot
    machine.stop()
    for cgroup in cgroups.load(state.cgroups):
        cgroups.remove(cgroup)
        assert not cgroup.folder.exists()


def test_a_machine_has_its_own_processes_name_and_network_settings(boot):
    booted = boot(cgroups.own_parents())
    assert booted.stderr == ""
    seen = json.loads(booted.stdout)
    assert (seen["pid"], seen["hostname"]) == (1, "node1")
    assert seen["writable"] == ["net/ipv4/ip_forward"]


def test_on_v2_a_machine_sees_its_own_cgroup_as_the_root_and_leaves_it_empty(boot):
    booted = boot(version2_parents())
    assert booted.stderr == ""
    seen = json.loads(booted.stdout)
    assert "0::/system" in seen["cgroups"]
    assert {"cgroup.type", "system"} <= set(seen["top"])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("sandbox._cover_kernel_settings = lambda: None", "/proc/sys/kernel/panic is the kernel's"),
        ("sandbox.MS_RDONLY = 0", "/proc/sys is writable; /sys is writable"),
        ("boot.syscalls.CLONE_NEWUTS = 0", "it shares the host's uts namespace"),
    ],
)
def test_a_machine_with_a_hole_in_its_sandbox_refuses_to_boot(boot, fault, complaint):
    booted = boot(cgroups.own_parents(), fault)
    assert booted.stdout == ""
    assert "Refusing to run a machine that can reach the host" in booted.stderr
    assert complaint in booted.stderr


def test_the_host_itself_fails_the_check():
    host = selfcheck.observe()
    found = selfcheck.leaks(host, host)
    assert sum("namespace" in leak for leak in found) == 6
    assert "/proc/sys/vm/overcommit_memory is the kernel's own" in found


def test_routes_shared_mounts_and_foreign_cgroups_each_fail_the_check():
    host = selfcheck.observe()
    table = mounts.parse(
        "1 0 8:1 / / rw shared:1 - ext4 disk rw\n2 1 0:2 /.. /cg rw - cgroup2 none rw"
    )
    view = selfcheck.View(host.namespaces, table, True, [Path("/all")])
    assert {
        "it has a default route",
        "its mounts propagate",
        "/all shows all of the host's cgroups",
        "/cg shows cgroups that are not its own",
    } <= set(selfcheck.leaks(view, host))


def test_a_process_that_took_over_a_machines_number_is_left_alone(tmp_path):
    machine = Machine(StateFolder(tmp_path), "node1")
    machine.home.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        machine.pid_file.write_text(f"{bystander.pid} an-earlier-boot/123\n")
        machine.stop()
        assert bystander.poll() is None

        machine.record(bystander.pid)
        machine.stop()
        assert wait_for(bystander.poll, "the recorded process to end") == -9
