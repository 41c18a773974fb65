"""Where a cluster's cgroups go, on each layout that hosts have."""

from pathlib import Path

import pytest

from hack.cluster import cgroups, mounts
from hack.cluster.cgroups import Cgroup
from hack.errors import SetupError


def mounted(point, kind, options="rw", root="/"):
    return mounts.parse(f"30 20 0:9 {root} {point} rw,relatime shared:4 - {kind} none {options}")


def version2_tree(top, handed_down):
    for path, controllers in handed_down.items():
        (top / path).mkdir(parents=True, exist_ok=True)
        (top / path / "cgroup.subtree_control").write_text(f"{controllers}\n")
    return mounted(top, "cgroup2")


HYBRID = [
    *mounted("/cg/unified", "cgroup2"),
    *mounted("/cg/systemd", "cgroup", "rw,xattr,name=systemd"),
    *mounted("/cg/cpuset", "cgroup", "rw,cpuset"),
    *mounted("/cg/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
    *mounted("/cg/memory", "cgroup", "rw,memory"),
    *mounted("/cg/pids", "cgroup", "rw,pids"),
]


def test_on_v1_the_cluster_stays_under_the_callers_own_limits():
    membership = "5:pids:/\n4:memory:/ci/job:7\n3:cpu,cpuacct:/ci\n1:name=systemd:/s\n0::/s\n"
    assert cgroups.parents(membership, HYBRID) == [
        Cgroup(Path("/cg/pids"), "pids"),
        Cgroup(Path("/cg/memory/ci/job:7"), "memory"),
        Cgroup(Path("/cg/cpu,cpuacct/ci"), "cpu,cpuacct"),
        Cgroup(Path("/cg/systemd/s"), "name=systemd"),
    ]


def test_in_a_container_the_mount_may_show_only_the_callers_subtree():
    table = mounted("/cg", "cgroup", "rw,cpu,memory,pids", root="/docker/abc")
    assert cgroups.parents("1:cpu,memory,pids:/docker/abc/job", table) == [
        Cgroup(Path("/cg/job"), "cpu,memory,pids")
    ]


def test_on_v1_a_missing_controller_is_named():
    with pytest.raises(SetupError, match=r"controllers memory\."):
        cgroups.parents("5:pids:/\n3:cpu,cpuacct:/\n0::/\n", HYBRID)


def test_on_v2_the_cluster_goes_under_the_nearest_cgroup_that_hands_controllers_down(tmp_path):
    table = version2_tree(
        tmp_path,
        {
            ".": "cpuset cpu io memory pids",
            "user.slice": "cpu memory pids",
            "user.slice/user-0.slice": "memory pids",
            "user.slice/user-0.slice/session-1.scope": "",
        },
    )
    membership = "0::/user.slice/user-0.slice/session-1.scope\n"
    assert cgroups.parents(membership, table) == [Cgroup(tmp_path / "user.slice")]


def test_a_v1_hierarchy_without_controllers_does_not_hide_v2(tmp_path):
    table = version2_tree(tmp_path, {".": "cpu memory pids"}) + HYBRID[1:2]
    assert cgroups.parents("1:name=systemd:/\n0::/\n", table) == [Cgroup(tmp_path)]


def test_on_v2_the_hosts_own_cgroups_are_never_changed_to_suit_us(tmp_path):
    table = version2_tree(tmp_path, {".": "memory pids", "job": ""})
    with pytest.raises(SetupError, match=rf"'\+cpu \+memory \+pids' to {tmp_path}/cgroup.subtree"):
        cgroups.parents("0::/job\n", table)
    assert (tmp_path / "cgroup.subtree_control").read_text() == "memory pids\n"


def test_a_host_without_cgroups_is_told_so():
    with pytest.raises(SetupError, match="none are mounted"):
        cgroups.parents("0::/\n", [])


def test_on_v2_every_available_controller_is_handed_down(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids\n")
    cgroups.delegate_controllers(Cgroup(tmp_path))
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"


def test_a_space_in_a_mount_point_is_read_back():
    (mount,) = mounted(r"/my\040checkout", "ext4")
    assert mount.point == Path("/my checkout")
