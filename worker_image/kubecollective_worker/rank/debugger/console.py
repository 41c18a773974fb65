"""pdb's standard input and output on a rank: whichever client has attached last."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
from collections.abc import Callable, Iterator
from typing import Any

from kubecollective_worker.contracts import debugger, tunnels
from kubecollective_worker.contracts.debugger import MAX_CHARACTERS
from kubecollective_worker.host import prompt_sockets

#: A client that takes no bytes for so long is dropped.
_SOCKET_SECONDS = 30.0


class Console:
    """A client stays attached from one stop to the next. If it leaves, the rank waits for another.

    A new client takes the prompt over, so one that has vanished blocks nobody.
    """

    def __init__(self, role: str, rank: int, post_mortem: bool) -> None:
        self._rank, self._post_mortem = rank, post_mortem
        self._attach_command = debugger.attach_command(role, rank, os.environ)
        self._listener: socket.socket | None = None
        self._client: socket.socket | None = None
        #: The end of the output, which is the prompt if nothing follows it.
        self._unfinished_line = ""
        #: This stop's notice, until it has been printed.
        self._notice = b""
        self._greet: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def stopped(self, what: str, greet: Callable[[], None]) -> Iterator[None]:
        """Enter once a client is attached. `greet` tells any later one where the thread is."""
        path = prompt_sockets.of_this_thread(self._rank)
        self._notice = debugger.notice(what, self._attach_command)
        try:
            with socket.socket(socket.AF_UNIX) as self._listener:
                path.unlink(missing_ok=True)
                self._listener.bind(str(path))
                self._listener.listen()
                self._greet = greet
                if not self._client or _readable([self._client], timeout=0):  # It has left.
                    self._accept()
                yield
        finally:
            path.unlink(missing_ok=True)

    def write(self, text: str) -> int:
        lines, newline, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        self._send_text(lines + newline)
        return len(text)

    def flush(self) -> None:
        """Whole lines have been sent, and the rest may be a prompt."""

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        """Show the prompt until some client answers. So pdb never sees the end of its input."""
        prompt, self._unfinished_line = self._unfinished_line, ""
        self._send_text(prompt[:-MAX_CHARACTERS])
        request = {
            "prompt": prompt[-MAX_CHARACTERS:],
            "post_mortem": self._post_mortem,
            "attach": self._attach_command,
        }
        while True:
            if answer := self._ask(request):
                if answer["line"] is not None:
                    return f"{answer['line']}\n"
                self._notice = b""  # It leaves on purpose, and must not be called back.
            self._accept()
            self._greet()

    def source_of(self, file: str) -> str:
        """The text of a file that only the client has, or "" if it does not have it either."""
        return str(self._ask({"source_of": file}).get("source", ""))

    def running(self) -> None:
        """Tell the client that the thread goes on, and may stop again."""
        self._send({"running": True})

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _accept(self) -> None:
        assert self._listener
        self.close()
        with contextlib.suppress(OSError):
            os.write(2, self._notice)  # The user may have replaced `sys.stderr`.
        self._notice = b""
        _readable([self._listener])  # Unlike `accept`, this ignores `socket.setdefaulttimeout`.
        self._client, _ = self._listener.accept()
        self._client.settimeout(_SOCKET_SECONDS)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The client's answer. It is empty if the client is gone, or another wants its place."""
        assert self._listener
        self._send(request)
        if self._client and self._client in _readable([self._client, self._listener]):
            with contextlib.suppress(OSError):
                return dict(tunnels.read_message(self._client.recv))
        self.close()
        return {}

    def _send_text(self, text: str) -> None:
        for start in range(0, len(text), MAX_CHARACTERS):
            self._send({"text": text[start : start + MAX_CHARACTERS]})

    def _send(self, message: dict[str, Any]) -> None:
        if self._client:
            try:
                self._client.sendall(tunnels.encode_message(message), socket.MSG_NOSIGNAL)
            except OSError:
                self.close()


def _readable(sockets: list[socket.socket], timeout: float | None = None) -> list[object]:
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]
