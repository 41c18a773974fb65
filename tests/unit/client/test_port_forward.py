"""A port-forward over real TLS, to a scripted API server that is also its own proxy."""

import base64
import hashlib
import http.client
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from hack.cluster import pki
from hack.waiting import wait_for
from kubecollective.client import portforward
from kubecollective.client.kube_client import KubeClient
from kubecollective.client.portforward import PortForward
from kubecollective.client.stream import Stream

CONTINUATION, BINARY, CLOSE, PING, PONG = 0, 2, 8, 9, 10
#: websocket-client before 1.9 uses no proxy for 127.0.0.1.
HOST = "127.0.0.2"


def frame(payload, opcode=BINARY, final=True):
    size = len(payload)
    length = bytes([size]) if size < 126 else b"\x7f" + size.to_bytes(8, "big")
    return bytes([0x80 * final | opcode]) + length + payload


PORTS = frame(b"\0\x40\x1f") + frame(b"\1\x40\x1f")


class Server:
    def __init__(self, listener, tls, proxied):
        self.socket, _ = listener.accept()
        self.socket.settimeout(30)
        if proxied:
            with self.socket.makefile("rb") as request:
                assert request.readline().startswith(b"CONNECT")
                http.client.parse_headers(request)
            self.socket.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.incoming = self.socket.makefile("rb")

    def upgrade(self, first_frames):
        self.incoming.readline()
        key = http.client.parse_headers(self.incoming)["Sec-WebSocket-Key"]
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.socket.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n%s" % (base64.b64encode(digest), first_frames)
        )

    def read_frame(self):
        kind, size = self.incoming.read(2)
        if (size := size & 0x7F) >= 126:
            size = int.from_bytes(self.incoming.read(2 if size == 126 else 8), "big")
        assert self.incoming.read(4) == bytes(4)
        return kind & 0xF, self.incoming.read(size)

    def close(self):
        self.incoming.close()
        self.socket.close()


@pytest.fixture
def listener():
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(30)
        yield listener


@pytest.fixture
def forwarded(api, listener, tmp_path):
    keys = pki.generate()
    (tmp_path / "api.pem").write_text(keys["api.crt"] + keys["api.key"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "api.pem")
    address = f"{HOST}:{listener.getsockname()[1]}"

    @contextmanager
    def connect(first_frames=PORTS, proxied=False):
        cluster = {"server": f"https://{address}", "insecure-skip-tls-verify": True}
        api.configure(cluster | ({"proxy-url": f"http://{address}"} if proxied else {}))
        with ThreadPoolExecutor() as pool:
            opening = pool.submit(PortForward, KubeClient(), "head", 8000, 30)
            with closing(Server(listener, tls, proxied)) as server:
                server.upgrade(first_frames)
                with closing(opening.result()) as client:
                    yield client, server, pool

    return connect


def receive(client):
    buffer = bytearray(100)
    return bytes(buffer[: client.recv_into(buffer)])


@pytest.mark.parametrize("proxied", [False, True])
def test_data_flows_both_ways_until_the_server_closes(forwarded, proxied):
    data = os.urandom(1 << 20)
    with forwarded(proxied=proxied) as (client, server, pool):
        for size in (124, 125, 65534, 65535):  # Around each change in how a length is written.
            pool.submit(client.sendall, data[:size])
            assert server.read_frame() == (BINARY, b"\0" + data[:size])
        pool.submit(server.socket.sendall, frame(b"\0" + data) + frame(b"\x03\xe8", CLOSE))
        assert b"".join(iter(lambda: receive(client), b"")) == data


def test_a_proxy_may_split_any_message_and_ping_between_its_frames(forwarded):
    def split(message):
        pieces = [frame(bytes([byte]), CONTINUATION, final=False) for byte in message]
        return frame(b"ping", PING).join([frame(b"", final=False), *pieces, frame(b"", 0)])

    messages = [b"\0\x40\x1f", b"\1\x40\x1f", b"\0hello"]
    first = frame(b"", PONG) + b"".join(map(split, messages)) + frame(b"", CLOSE)
    with forwarded(first) as (client, server, _):
        assert b"".join(iter(lambda: receive(client), b"")) == b"hello"
        assert server.read_frame() == (PONG, b"ping")


def test_a_ping_during_a_blocked_send_is_answered_after_it(forwarded):
    with forwarded() as (client, server, pool):
        pool.submit(client.sendall, bytes(32 << 20))
        server.incoming.peek()
        server.socket.sendall(frame(b"ping", PING) + frame(b"\0hello"))
        assert receive(client) == b"hello"
        assert len(server.read_frame()[1]) == 1 + (32 << 20)
        assert server.read_frame() == (PONG, b"ping")


def test_the_error_channel_has_the_reason(forwarded):
    first = PORTS + frame(b"\1no port")
    with forwarded(first) as (client, _, _), pytest.raises(ConnectionError, match=r"^no port$"):
        receive(client)


def test_an_end_is_noticed_even_if_tls_has_read_ahead(forwarded):
    with forwarded() as (client, server, _):
        stream = Stream(client, "token")
        server.socket.sendall(frame(b"\0" + frame(b"result")) + frame(b"", CLOSE))
        assert stream.receive(30) == b"result"
        server.close()
        wait_for(lambda: not stream.is_idle(), "the end")


def test_a_receive_times_out_or_is_aborted(forwarded):
    with forwarded() as (client, _, pool):
        stream = Stream(client, "token")
        with pytest.raises(TimeoutError):
            stream.receive(0.01)
        assert stream.is_idle()
        receiving = pool.submit(stream.receive, None)
        stream.abort()
        assert isinstance(receiving.exception(30), OSError)


def test_a_server_that_never_answers_is_a_timeout(api, listener, monkeypatch):
    monkeypatch.setattr(portforward, "_CONNECT_SECONDS", 0.05)
    api.configure({"server": f"http://{HOST}:{listener.getsockname()[1]}"})
    with pytest.raises(TimeoutError, match="API server did not answer"):
        PortForward(KubeClient(), "head", 8000, 30)
