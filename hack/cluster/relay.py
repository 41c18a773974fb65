"""The one way into a local cluster: a TCP relay from the host's loopback to the API server.

The listening socket is made on the host and inherited by the hub. A socket stays in the network
namespace where it was made, so the two sides need no link and no route between them.
"""

import socket
from contextlib import suppress
from threading import Thread

Address = tuple[str, int]


def start(listener: socket.socket, target: Address) -> None:
    Thread(target=_accept, args=(listener, target), daemon=True).start()


def _accept(listener: socket.socket, target: Address) -> None:
    while True:
        client, _ = listener.accept()
        Thread(target=_connect, args=(client, target), daemon=True).start()


def _connect(client: socket.socket, target: Address) -> None:
    with client, suppress(OSError), socket.create_connection(target) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(256 * 1024))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            sink.sendall(buffer[:size])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
