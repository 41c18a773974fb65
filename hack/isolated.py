"""Run a command in a fresh network namespace that has only loopback.

    python -m hack.isolated pytest tests/runtime

Ray listens on every interface, finds its own address by routing toward a public DNS server, and
asks the cloud metadata addresses even with usage statistics off. In here it does none of that.

It needs no root where the kernel allows user namespaces. A user who may not make a namespace gets
the command run without one if there is no route out anyway, or with `--if-possible` first. That is
for `kc.local`, which by itself keeps Ray on loopback and away from those addresses.

Where mounts are allowed the command also gets an empty /dev/shm, so that a test for leaked shared
memory sees nothing of a suite that runs beside it.
"""

import contextlib
import fcntl
import os
import site
import socket
import struct
import sys
from pathlib import Path

from hack import paths, syscalls

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def routed_interfaces() -> set[str]:
    """The interfaces, other than loopback, that this process has a route through."""
    ipv4, ipv6 = Path("/proc/self/net/route"), Path("/proc/self/net/ipv6_route")
    names = {line.split()[0] for line in ipv4.read_text().splitlines()[1:]}
    if ipv6.exists():
        names |= {line.split()[-1] for line in ipv6.read_text().splitlines()}
    return names - {"lo"}


def ensure(module: str) -> None:
    """If this process has a route out, replace it with `python -m MODULE` in a namespace."""
    if routed_interfaces():
        main([sys.executable, "-m", module, *sys.argv[1:]])


def main(command: list[str]) -> None:
    if optional := command[:1] == ["--if-possible"]:
        command = command[1:]
    if not command:
        sys.exit("usage: python -m hack.isolated [--if-possible] COMMAND [ARGUMENT...]")
    environment = {**os.environ, **_ray_environment()}
    try:
        if (routed_interfaces() and not optional) or _can_leave_the_network():
            _leave_the_network()
    except OSError as error:
        sys.exit(f"Cannot make a network namespace ({error}). {_remedy()}")
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


def _remedy() -> str:
    if os.geteuid() == 0:
        return "In a container, root needs the capabilities SYS_ADMIN and NET_ADMIN for that."
    return (
        "Without root that takes a user namespace, which this host forbids. Run this as root, or "
        "allow user namespaces: see the sysctls user.max_user_namespaces, "
        "kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns, and in "
        "a container its seccomp profile."
    )


def _ray_environment() -> dict[str, str]:
    # A Ray head that finds this file in its home believes it, and asks no metadata address.
    home = paths.LOCAL / "isolated-home"
    home.mkdir(parents=True, exist_ok=True)
    if not (config := home / "ray_bootstrap_config.yaml").exists():
        config.write_text("{}\n")
    return {
        "HOME": str(home),
        "KUBECOLLECTIVE_CACHE": str(paths.cache()),  # which would otherwise move with HOME
        "PYTHONUSERBASE": site.getuserbase(),  # and so would this
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: use loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's default, 15, other busy processes starve actors.
    }


def _can_leave_the_network() -> bool:
    """A child tries it, because an attempt that fails halfway cannot be undone."""
    if not (child := os.fork()):
        try:
            _leave_the_network()
        except OSError:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _leave_the_network() -> None:
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0:
        syscalls.unshare(syscalls.CLONE_NEWNET)
    else:
        syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with contextlib.suppress(OSError):
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
        syscalls.mount("tmpfs", "/dev/shm", "tmpfs", options="mode=1777")


if __name__ == "__main__":
    main(sys.argv[1:])
