"""A cluster's own subtree of control groups, on cgroup v1 and v2.

Only folders that this module made are ever written to. Each machine gets a cgroup namespace rooted
in that subtree, so its kubelet takes its own folder for the whole hierarchy.
"""

import errno
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hack import syscalls
from hack.cluster import mounts
from hack.cluster.mounts import Mount
from hack.errors import SetupError
from hack.waiting import wait_for

MOUNT_POINT = Path("/sys/fs/cgroup")
KUBELET_NEEDS = frozenset({"cpu", "memory", "pids"})


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    controllers: str = ""  # which v1 hierarchy, as in "cpu,cpuacct" or "name=systemd"; none on v2

    def child(self, name: str) -> "Cgroup":
        return replace(self, folder=self.folder / name)


def parents(
    membership: str, table: Sequence[Mount], needed: frozenset[str] = KUBELET_NEEDS
) -> list[Cgroup]:
    """Where the subtree goes in each hierarchy, for a caller with this /proc/self/cgroup.

    On v1 that is the caller's own cgroup, so its limits still hold. On v2 a cgroup with processes
    cannot delegate controllers, so it is the nearest one above that already does.
    """
    paths = dict(line.split(":", 2)[1:] for line in membership.splitlines())
    version1 = [
        Cgroup(folder, controllers)
        for controllers, path in paths.items()
        if controllers and (folder := _folder(Path(path), table, "cgroup", controllers))
    ]
    present = {name for cgroup in version1 for name in cgroup.controllers.split(",")}
    if present & KUBELET_NEEDS:
        if missing := needed - present:
            raise SetupError(
                f"A kubelet needs the cgroup controllers {', '.join(sorted(missing))}."
            )
        return version1
    own = _folder(Path(paths[""]), table, "cgroup2", "") if "" in paths else None
    if own is None:
        raise SetupError("A kubelet needs control groups, and none are mounted.")
    above = [f for f in (own, *own.parents) if (f / "cgroup.subtree_control").exists()]
    for folder in above:
        if needed <= set((folder / "cgroup.subtree_control").read_text().split()):
            return [Cgroup(folder)]
    wanted = " ".join(f"+{name}" for name in sorted(needed))
    raise SetupError(
        "No cgroup hands down the controllers that a kubelet needs. "
        f"Write '{wanted}' to {above[-1] / 'cgroup.subtree_control'}, then try again."
    )


def own_parents() -> list[Cgroup]:
    return parents(Path("/proc/self/cgroup").read_text(), mounts.table())


def create(cgroup: Cgroup) -> None:
    cgroup.folder.mkdir()
    if "cpuset" in cgroup.controllers.split(","):  # on v1 it starts empty, and admits nobody
        for name in ("cpuset.cpus", "cpuset.mems"):
            (cgroup.folder / name).write_text((cgroup.folder.parent / name).read_text())


def delegate_controllers(cgroup: Cgroup) -> None:
    """On v2, let the children use every controller. `cgroup` must hold no process."""
    if not cgroup.controllers:
        available = (cgroup.folder / "cgroup.controllers").read_text().split()
        (cgroup.folder / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in available))


def limit(cgroup: Cgroup) -> None:
    """Keep a runaway pod from taking the host down, and a busy host from starving the cluster."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    limits = {
        "memory.limit_in_bytes": memory,
        "memory.max": memory,
        "pids.max": 16384,
        # By default the whole cluster would weigh as much as one host process; this is four.
        "cpu.shares": 4096,
        "cpu.weight": 400,
    }
    for name, value in limits.items():
        if (cgroup.folder / name).exists():
            (cgroup.folder / name).write_text(str(value))


def enter(cgroups: Sequence[Cgroup]) -> None:
    """Make `cgroups`, move this process there, and make them the root of what it sees."""
    for cgroup in cgroups:
        create(cgroup)
        _join(cgroup)
    syscalls.unshare(syscalls.CLONE_NEWCGROUP)
    for cgroup in cgroups:
        create(cgroup.child("system"))
        _join(cgroup.child("system"))
        delegate_controllers(cgroup)


def mount(cgroups: Sequence[Cgroup]) -> None:
    """Mount the hierarchies afresh. After `enter`, such mounts show only our subtree."""
    if not cgroups[0].controllers:
        syscalls.mount("cgroup2", MOUNT_POINT, "cgroup2")
        return
    syscalls.mount("tmpfs", MOUNT_POINT, "tmpfs", options="mode=755")
    for cgroup in cgroups:
        name = cgroup.controllers.removeprefix("name=")
        options = name if name == cgroup.controllers else f"none,{cgroup.controllers}"
        (MOUNT_POINT / name).mkdir()
        syscalls.mount("cgroup", MOUNT_POINT / name, "cgroup", options=options)
        for alias in set(name.split(",")) - {name}:
            (MOUNT_POINT / alias).symlink_to(name)


def remove(cgroup: Cgroup) -> None:
    """Remove a subtree, as soon as its dying processes have left it."""

    def removed() -> bool:
        try:
            for folder, _, _ in os.walk(cgroup.folder, topdown=False):
                os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
        return not cgroup.folder.exists()

    wait_for(removed, f"the processes in {cgroup.folder} to end", interval=0.05)


def save(cgroups: Sequence[Cgroup], record: Path) -> None:
    record.write_text(json.dumps({str(cgroup.folder): cgroup.controllers for cgroup in cgroups}))


def load(record: Path) -> list[Cgroup]:
    saved = json.loads(record.read_text()) if record.exists() else {}
    return [Cgroup(Path(folder), controllers) for folder, controllers in saved.items()]


def _join(cgroup: Cgroup) -> None:
    (cgroup.folder / "cgroup.procs").write_text("0")


def _folder(path: Path, table: Sequence[Mount], kind: str, controllers: str) -> Path | None:
    names = set(controllers.split(",")) - {""}
    for entry in table:
        if entry.kind == kind and names <= entry.options and path.is_relative_to(entry.root):
            return entry.point / path.relative_to(entry.root)
    return None
