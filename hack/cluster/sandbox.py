"""Sets up a machine's mounts: it sees the host's files, but cannot change its kernel settings."""

from collections.abc import Sequence
from pathlib import Path

from hack.cluster import cgroups
from hack.cluster.cgroups import Cgroup
from hack.syscalls import (
    MS_BIND,
    MS_MOVE,
    MS_PRIVATE,
    MS_RDONLY,
    MS_REC,
    MS_REMOUNT,
    MS_SHARED,
    detach,
    mount,
)

# Global settings that a kubelet insists on. It gets plain files that already hold these values.
KUBELET_SETTINGS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}

# Each machine has its own, so nothing that the cluster needs may be kept under them.
COVERED = (Path("/run"), Path("/var/lib"), Path("/var/log"))


def build(home: Path, resolver: Path, own_cgroups: Sequence[Cgroup]) -> None:
    """Set up the mounts. Call this as the first process of new namespaces."""
    mount("none", "/", flags=MS_REC | MS_PRIVATE)  # first, so that no later step reaches the host
    mount("proc", "/proc", "proc")
    detach("/sys")
    mount("sysfs", "/sys", "sysfs", MS_RDONLY)
    cgroups.mount(own_cgroups)

    resolv_conf = Path("/etc/resolv.conf").resolve()
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    if resolv_conf.is_relative_to("/run"):  # as with systemd-resolved
        resolv_conf.parent.mkdir(parents=True, exist_ok=True)
        resolv_conf.touch()
    mount(resolver, resolv_conf, flags=MS_BIND)

    for name in ("lib", "log"):
        (home / name).mkdir(exist_ok=True)
        mount(home / name, Path("/var", name), flags=MS_BIND)
    if Path("/dev/kmsg").exists():
        mount("/dev/null", "/dev/kmsg", flags=MS_BIND)
    _cover_kernel_settings()


def share_mounts() -> None:
    """A kubelet needs shared mounts. These peer groups are new, so the host is in none of them."""
    mount("none", "/", flags=MS_REC | MS_SHARED)


def _cover_kernel_settings() -> None:
    stand_ins = Path("/run/kernel-settings")
    network = stand_ins / "net"  # these belong to our network namespace, and stay writable
    network.mkdir(parents=True)
    mount("/proc/sys/net", network, flags=MS_BIND)
    mount("/proc/sys", "/proc/sys", flags=MS_BIND)
    mount("none", "/proc/sys", flags=MS_REMOUNT | MS_BIND | MS_RDONLY)
    mount(network, "/proc/sys/net", flags=MS_MOVE)
    for name, value in KUBELET_SETTINGS.items():
        stand_in = stand_ins / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        mount(stand_in, Path("/proc/sys", name), flags=MS_BIND)
