"""Frees a thread that is blocked in Gloo or in a store, by shutting its sockets.

Nothing in torch does that: `abort`, `shutdown` and `destroy_process_group` all leave it blocked.
Gloo does not show its sockets either, so they are found through its event loops.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
from collections.abc import Container, Iterator
from pathlib import Path

from kubecollective_worker.contracts.ranks import Address

_WATCHED = re.compile(r"^tfd:\s*(\d+) events:\s*\w+ data:\s*(\w+)", re.MULTILINE)

#: What each file descriptor stood for when it was listed, such as "socket:[8123]".
Descriptors = dict[int, str]

_lock = threading.Lock()
#: The event loops that were made in `standalone_loops`.
_standalone: set[str] = set()


def _descriptors() -> Descriptors:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def gloo_loops() -> dict[str, Descriptors]:
    """The sockets of each of Gloo's event loops, by a name that lasts as long as the loop.

    Such a loop is an epoll that is woken through one pipe and tags each entry with a pointer.
    Ray's loops are woken through an eventfd, and Python's and libuv's tag with the descriptor.
    """
    descriptors = _descriptors()
    loops = {}
    for epoll in (fd for fd, target in descriptors.items() if target.endswith("[eventpoll]")):
        try:
            entries = _WATCHED.findall(Path(f"/proc/self/fdinfo/{epoll}").read_text())
        except OSError:
            continue
        if any(int(tag, 16) & 0xFFFFFFFF == int(fd) for fd, tag in entries):
            continue
        targets = {int(fd): descriptors.get(int(fd), "socket:") for fd, _ in entries}
        others = [target for target in targets.values() if not target.startswith("socket:")]
        if len(others) == 1 and others[0].startswith("pipe:"):
            loops[others[0]] = {fd: target for fd, target in targets.items() if target != others[0]}
    return loops


@contextlib.contextmanager
def standalone_loops() -> Iterator[set[str]]:
    """Keep the Gloo devices that this block makes from `shut_other_loops`.

    The set has their loops once the block has ended. A device starts its loop at once, so the loop
    is known before it has any connection.
    """
    made: set[str] = set()
    with _lock:
        before = gloo_loops().keys()
        yield made
        made.update(gloo_loops().keys() - before)
        _standalone.intersection_update(before)
        _standalone.update(made)


def shut_loops(loops: Container[str], how: int = socket.SHUT_RDWR) -> None:
    for loop, connections in gloo_loops().items():
        if loop in loops:
            shut(connections, how=how)


def shut_other_loops() -> None:
    """Shut the connections of every loop that is not standalone."""
    with _lock:
        for loop, connections in gloo_loops().items():
            if loop not in _standalone:
                shut(connections)


def _connected(descriptors: Descriptors) -> Iterator[tuple[socket.socket, Address]]:
    for descriptor, target in descriptors.items():
        try:
            copy = os.dup(descriptor)
        except OSError:
            continue
        try:
            connection = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            continue
        with connection:
            if not os.readlink(f"/proc/self/fd/{copy}").startswith(target):
                continue  # It was closed, and its number has gone to another socket.
            try:
                peer = connection.getpeername()
            except OSError:
                continue
            if isinstance(peer, tuple):
                yield connection, Address(peer[0].removeprefix("::ffff:"), peer[1])


def shut(
    descriptors: Descriptors, peer: Address | None = None, how: int = socket.SHUT_RDWR
) -> None:
    """Shut the connections among `descriptors`, or only those to `peer`."""
    for connection, address in _connected(descriptors):
        if peer in (None, address):
            with contextlib.suppress(OSError):
                connection.shutdown(how)


def shut_connections_to(peer: Address) -> None:
    shut({fd: each for fd, each in _descriptors().items() if each.startswith("socket:")}, peer)
