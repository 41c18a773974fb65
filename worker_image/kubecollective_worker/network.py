"""Keeps a rank's connections on the address at which Ray knows its host."""

from __future__ import annotations

import ipaddress
import socket

from kubecollective_worker import backends


def interface_variables(host: str) -> dict[str, str]:
    """The variables that give each backend the interface with the address `host`, if one has it."""
    import ray  # noqa: F401, I001  (Ray brings psutil, and puts it on the path)
    import psutil

    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            variables = filter(None, (backend.interface_variable for backend in backends.ALL))
            return {name: spelling.format(interface) for name, spelling in variables}
    return {}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bound_socket(host: str, port: int = 0) -> socket.socket:
    """A socket for a server that others reach at `host`: on every interface, or only on loopback.

    Until it listens, it holds the port for a server in another process. The kernel gives that port
    to nobody by chance, but lets a server that also sets SO_REUSEADDR bind it.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind((host if is_loopback(host) else "", port))
    except OSError:
        holder.close()
        raise
    return holder
