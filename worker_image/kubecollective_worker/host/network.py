"""Binds server sockets, on loopback only if the group's address is a loopback address."""

from __future__ import annotations

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def bound_socket(host: str, port: int = 0) -> socket.socket:
    """A socket for a server that others reach at `host`: on every interface, or only on loopback.

    Until it listens, it reserves the port for a server in another process. The kernel never picks
    that port as an ephemeral one, but lets a server that also sets SO_REUSEADDR bind it.
    """
    server = socket.socket(family(host))
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        server.bind((host if is_loopback(host) else "", port))
    except OSError:
        server.close()
        raise
    return server
