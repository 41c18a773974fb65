"""`kubectl collective exec`: joins this process's standard streams to a command in a rank's pod."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.tunnels import Tunnel, open_tunnel
from kubecollective.errors import Error
from kubecollective_worker.contracts import shell
from kubecollective_worker.contracts.shell import Kind

_INPUT_BYTES = 1 << 16


def run(coordinator: CoordinatorClient, role: str, rank: int, command: Sequence[str]) -> int:
    """Run the command, or without one a shell, and return its exit code."""
    arguments: dict[str, Any] = {"command": list(command)}
    if has_terminal := os.name == "posix" and os.isatty(0) and os.isatty(1) and _in_foreground():
        arguments["terminal"] = {"type": os.environ.get("TERM", "xterm"), "size": _size()}
    with (
        open_tunnel(coordinator, role, rank, shell.SERVICE, arguments) as tunnel,
        _raw_terminal(tunnel) if has_terminal else contextlib.nullcontext(),
    ):
        window = threading.Semaphore(shell.INPUT_WINDOW)
        threading.Thread(target=_send_input, args=(tunnel, window), daemon=True).start()
        while True:
            try:
                kind, data = shell.read(tunnel.receive)
            except OSError as error:
                raise Error(f"the pod of rank {rank} was lost: {error}") from None
            if kind == Kind.EXIT:
                return data[0]
            if kind == Kind.TAKEN:
                window.release()
            elif kind in (Kind.OUTPUT, Kind.ERRORS):
                stream = sys.stdout if kind == Kind.OUTPUT else sys.stderr
                stream.buffer.write(data)
                stream.buffer.flush()


def _send_input(tunnel: Tunnel, window: threading.Semaphore) -> None:
    with contextlib.suppress(OSError):
        while window.acquire() and (data := _read_input()):
            tunnel.send(shell.encode(Kind.INPUT, data))
        tunnel.send(shell.encode(Kind.INPUT))


def _read_input() -> bytes:
    """Not through `sys.stdin`, whose lock a waiting thread would hold while Python exits."""
    with contextlib.suppress(OSError):
        if sys.stdin and (not os.isatty(0) or _in_foreground()):
            return os.read(0, _INPUT_BYTES)
    return b""


def _in_foreground() -> bool:
    """A process in the background is stopped when it reads its terminal."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except (AttributeError, OSError):
        return True


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows, columns


@contextlib.contextmanager
def _raw_terminal(tunnel: Tunnel) -> Iterator[None]:
    """Pass each key on as it is, Ctrl-C too, and each change of the terminal's size."""
    import termios
    import tty

    def send_size() -> None:
        with contextlib.suppress(OSError):
            tunnel.send(shell.encode(Kind.RESIZE, shell.SIZE.pack(*_size())))

    def on_resize(*_: object) -> None:
        threading.Thread(target=send_size, daemon=True).start()

    settings = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, on_resize)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, settings)
