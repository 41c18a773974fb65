"""Refuse to start a kubelet that could reach the host.

A kubelet rewrites global kernel settings, makes mounts shared and rearranges every cgroup that it
sees. The sandbox is meant to hide all of those; this looks, without writing, at whether it did.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import mounts
from hack.cluster.mounts import Mount
from hack.cluster.sandbox import KUBELET_SETTINGS
from hack.errors import SetupError

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "uts")


@dataclass(frozen=True)
class View:
    """What a process can see."""

    namespaces: Mapping[str, str]
    mounts: Sequence[Mount]
    default_route: bool
    true_cgroup_roots: Sequence[Path]


def observe() -> View:
    table = mounts.table()
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    return View(
        namespaces={name: os.readlink(f"/proc/self/ns/{name}") for name in _NAMESPACES},
        mounts=table,
        default_route=any(route.split()[1] == "00000000" for route in routes),
        true_cgroup_roots=[mount.point for mount in table if _is_true_cgroup_root(mount)],
    )


def leaks(view: View, host: View) -> list[str]:
    found = [
        f"it shares the host's {name} namespace"
        for name in _NAMESPACES
        if view.namespaces[name] == host.namespaces[name]
    ]
    if view.default_route:
        found.append("it has a default route")
    if any(mount.propagates for mount in view.mounts):
        found.append("its mounts propagate")
    found += [f"{point} shows all of the host's cgroups" for point in view.true_cgroup_roots]
    found += [
        f"{mount.point} shows cgroups that are not its own"
        for mount in view.mounts
        if mount.kind in ("cgroup", "cgroup2") and mount.root != Path("/")
    ]
    found += [
        f"{path} is writable"
        for path in (Path("/proc/sys"), Path("/sys"))
        if not mounts.holding(path, view.mounts).read_only
    ]
    found += [
        f"{path} is the kernel's own"
        for path in (Path("/proc/sys", name) for name in KUBELET_SETTINGS)
        if mounts.holding(path, view.mounts).kind != "tmpfs"
    ]
    return found


def require_isolation(host: View) -> None:
    if found := leaks(observe(), host):
        raise SetupError(f"Refusing to run a machine that can reach the host: {'; '.join(found)}.")


def _is_true_cgroup_root(mount: Mount) -> bool:
    if mount.kind == "cgroup":
        return (mount.point / "release_agent").exists()
    return mount.kind == "cgroup2" and not (mount.point / "cgroup.type").exists()
