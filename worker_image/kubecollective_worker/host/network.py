"""Opens server sockets, on loopback alone if that is the group's address."""

from __future__ import annotations

import ipaddress
import socket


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
