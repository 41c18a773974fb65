"""Decides whether a group's bytes go straight between its pods, through Gloo, or through Ray.

Gloo has no authentication or encryption, and uses ports of its own. So the whole group stays on Ray
if any rank asks for that or uses Ray's TLS, or if its pods cannot reach each other.
"""

import contextlib
import logging
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from kubecollective_worker.host import network

from .gloo_mesh import Mesh
from .layout import Layout

VARIABLE = "KUBECOLLECTIVE_TRANSPORT"

#: Publishes this rank's JSON value for a step, and returns every rank's.
Exchange = Callable[[str, Any], list[Any]]

_PROBE_SECONDS = 3.5  # The kernel has then sent a lost SYN again at least twice.
_CONNECT_SECONDS = 30.0

_log = logging.getLogger(__name__)


def requires_ray() -> bool:
    """Whether this process's environment rules out Gloo. Raises ValueError if it is not valid."""
    given = os.environ.get(VARIABLE, "")
    choice = given.strip().lower() or "auto"
    if choice not in ("auto", "ray"):
        raise ValueError(f"{VARIABLE} must be auto or ray, not {given!r}")
    return choice == "ray" or os.environ.get("RAY_USE_TLS", "").strip().lower() in ("1", "true")


def connect(layout: Layout, exchange: Exchange, store: Any, timeout: float) -> Mesh | None:
    """Connect all ranks through Gloo. If any cannot, say why and return None on all."""
    addresses, failures = _probe(layout, exchange)
    mesh, failure = None, None
    if not failures:
        with contextlib.ExitStack() as cleanup:
            try:
                seconds, address = min(timeout, _CONNECT_SECONDS), addresses[layout.pod]
                mesh = Mesh(layout, store, address, seconds)
                cleanup.callback(mesh.close)
            except RuntimeError as error:
                failure = f"Gloo could not connect rank {layout.rank}: {error}"
            if not (failures := list(filter(None, exchange("connected", failure)))):
                cleanup.pop_all()
                return mesh
    if layout.rank == 0:
        _log.warning(
            "kubecollective: tensors go between pods through Ray, which is slower, because %s. "
            "To choose that and skip this check, set %s=ray.",
            failures[0].rstrip("."),
            VARIABLE,
        )
    return None


def _probe(layout: Layout, exchange: Exchange) -> tuple[list[str], list[str]]:
    """Each pod's address, and why any leader cannot reach a free port at another's.

    Gloo would take its whole timeout to find out, and could not tell a closed port from a slow
    rank. Here the peer's kernel answers, however busy the peer is.
    """
    leaders, own, failure = [ranks[0] for ranks in layout.pods], None, None
    with contextlib.ExitStack() as cleanup:
        if layout.index == 0:
            try:
                host = _own_address()
                listener = socket.create_server(
                    (host, 0), family=network.family(host), backlog=len(leaders)
                )
                own = cleanup.enter_context(listener).getsockname()[:2]
            except OSError as error:
                failure = f"rank {layout.rank} has no address for Gloo: {error}"
        published = exchange("addresses", [own, failure])
        if failures := [each for _, each in published if each]:
            return [], failures
        endpoints = [tuple(published[leader][0]) for leader in leaders]
        if own and (problem := _first_unreachable(endpoints)):
            pod, why = problem
            failure = (
                f"rank {layout.rank} cannot reach {layout.name_pod_of(leaders[pod])} "
                f"at {endpoints[pod][0]}: {why}"
            )
        return [host for host, _ in endpoints], list(filter(None, exchange("reached", failure)))


def _own_address() -> str:
    """The address of Gloo's interface if the user chose one, or else this node's address in Ray."""
    import ray  # noqa: I001  (Ray brings psutil, and puts it on the path)
    import psutil

    in_ray: str = ray.util.get_node_ip_address()
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return in_ray
    entries = psutil.net_if_addrs().get(interface, ())
    found = [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
    if not found:
        raise OSError(f"GLOO_SOCKET_IFNAME is {interface!r}, which is no interface with an address")
    return in_ray if in_ray in found else str(found[0])


def _first_unreachable(endpoints: Sequence[tuple[str, int]]) -> tuple[int, str] | None:
    """Connect to all at once. Return the index of one that fails, and why."""
    with contextlib.ExitStack() as cleanup:
        poll, pending = select.poll(), {}
        for index, endpoint in enumerate(endpoints):
            connection = cleanup.enter_context(socket.socket(network.family(endpoint[0])))
            connection.setblocking(False)
            try:
                with contextlib.suppress(BlockingIOError):
                    connection.connect(endpoint)
            except OSError as error:
                return index, str(error.strerror)
            poll.register(connection, select.POLLOUT)
            pending[connection.fileno()] = index, connection
        deadline = time.monotonic() + _PROBE_SECONDS
        while pending:
            if not (ended := poll.poll(max(0, deadline - time.monotonic()) * 1000)):
                return min(index for index, _ in pending.values()), "no answer"
            for descriptor, _ in ended:
                poll.unregister(descriptor)
                index, connection = pending.pop(descriptor)
                if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return index, os.strerror(number)
    return None
