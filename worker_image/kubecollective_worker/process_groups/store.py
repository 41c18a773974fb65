"""Opens torch's TCPStore, which left alone listens on every interface, whatever its address."""

from __future__ import annotations

import contextlib
import importlib
import socket
import time
from typing import Any

import torch.distributed as dist

from kubecollective_worker.host import network

_LISTENER_SECONDS = 2.0
_RETRY_SECONDS = 0.01


def open_store(host_name: str, port: int, *args: Any, **options: Any) -> Any:
    """As `dist.TCPStore`, but a server whose address is loopback listens only there."""
    if options.get("is_master") and network.is_loopback(host_name):
        # If the port is taken, torch shares this process's own server there, or says what is wrong.
        with contextlib.suppress(OSError):
            listener = network.bound_socket(host_name, port)
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    return dist.TCPStore(host_name, port, *args, **options)


def use_for_rendezvous(group_host: str) -> None:
    """In a group on loopback, make the user's `init_process_group` listen only on loopback too.

    Not on a cluster, where rank 0 of a script may pass localhost and still expect other pods.
    """
    if network.is_loopback(group_host):
        vars(importlib.import_module("torch.distributed.rendezvous"))["TCPStore"] = open_store


def connect_without_back_off(master: str) -> None:
    """Have `init_process_group` wait briefly for rank 0 to listen, and only then connect.

    A refused connection makes torch sleep for about half a second. Among ranks that all start
    within milliseconds, that would be most of a restart.
    """
    rendezvous = vars(importlib.import_module("torch.distributed.rendezvous"))
    store = rendezvous["TCPStore"]

    def open_when_listening(host_name: str, port: int, *args: Any, **options: Any) -> Any:
        deadline = time.monotonic() + _LISTENER_SECONDS
        is_client = host_name == master and options.get("is_master") is False
        while is_client and time.monotonic() < deadline and not _listens(host_name, port):
            time.sleep(_RETRY_SECONDS)
        return store(host_name, port, *args, **options)

    rendezvous["TCPStore"] = open_when_listening


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _LISTENER_SECONDS):
        return True
    return False
