"""Boot one machine: `python -m hack.cluster.boot FOLDER NAME [LISTENER_FD]`.

This process makes the namespaces, leaves a child in them as their first process, and returns.
"""

import os
import socket
import sys
from pathlib import Path

from hack import syscalls
from hack.cluster import cgroups, hub, node, sandbox, selfcheck
from hack.cluster.layout import HUB, StateFolder
from hack.cluster.machine import Machine
from hack.cluster.services import Services
from hack.errors import SetupError


def isolate(machine: Machine) -> None:
    """Make the namespaces. Returns only in the machine's first process, once that is isolated."""
    host = selfcheck.observe()
    own_cgroups = machine.cgroups
    cgroups.enter(own_cgroups)
    syscalls.unshare(
        syscalls.CLONE_NEWIPC
        | syscalls.CLONE_NEWNET
        | syscalls.CLONE_NEWPID
        | syscalls.CLONE_NEWUTS
    )
    if child := os.fork():
        machine.record(child)
        os._exit(0)
    syscalls.unshare(syscalls.CLONE_NEWNS)
    sandbox.build(machine.home, machine.state.config / "resolv.conf", own_cgroups)
    selfcheck.require_isolation(host)
    sandbox.share_mounts()
    socket.sethostname(machine.name)


def main(folder: str, name: str, listener: str = "") -> None:
    state = StateFolder(Path(folder))
    machine = Machine(state, name)
    isolate(machine)
    services = Services(machine)
    if name == HUB:
        hub.start(state, services, socket.socket(fileno=int(listener)))
    else:
        node.start(state, services, next(n for n in state.nodes if n.name == name))
    services.supervise()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (SetupError, OSError) as error:
        sys.exit(str(error))
