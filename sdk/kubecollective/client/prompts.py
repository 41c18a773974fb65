"""The client's side of the debugger: shows stopped ranks' prompts, one rank at a time."""

from __future__ import annotations

import contextlib
import linecache
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from kubecollective.client import keyboard
from kubecollective.client.stops import Stop, Stops
from kubecollective.client.tunnels import Tunnel, open_tunnel
from kubecollective.errors import Error
from kubecollective_worker.contracts import debugger, tunnels

#: A rank that takes longer for a step may be waiting for one that is stopped, so that one is next.
STEP_SECONDS = 3.0
_POLL_SECONDS = 0.1


class Prompts:
    def __init__(self, stops: Sequence[Stops], over: Callable[[], bool]) -> None:
        """`over` tells when to give up, as when the call has ended."""
        self._stops, self._over = stops, over
        #: Whether the input had ended at the latest prompt.
        self.input_ended = False
        #: Of the ranks that raise in one call, only the first gets a prompt.
        self._had_post_mortem = False

    def show_next(self) -> None:
        """Serve the first stopped rank, until it goes on or the user leaves it."""
        stops = next(stops for stops in self._stops if stops)
        stop = stops.popleft()
        try:
            tunnel = open_tunnel(*stop, debugger.SERVICE, {}, tunnels.OPEN_SECONDS)
        except (Error, TimeoutError) as error:
            _tell(stop, f"has stopped, but its prompt cannot be reached: {error}")
            return
        try:
            with tunnel:
                self._converse(stop, tunnel)
        except (keyboard.Unwanted, KeyboardInterrupt) as error:
            print(flush=True)
            stops.appendleft(stop)  # A future may be waited for again.
            if isinstance(error, KeyboardInterrupt):
                raise

    def _converse(self, stop: Stop, tunnel: Tunnel) -> None:
        messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=_receive, args=(tunnel, messages), daemon=True).start()
        dismissed, running_since = self._had_post_mortem, None
        while True:
            try:
                message = messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._over():
                    return
                slow = running_since and time.monotonic() - running_since > STEP_SECONDS
                if slow and any(self._stops):
                    _tell(stop, "is still running, and may be waiting for a rank that has stopped")
                    return
                continue
            if message is None:
                return
            running_since = time.monotonic() if "running" in message else None
            if "text" in message and not dismissed:
                print(_printable(message["text"]), end="", flush=True)
            elif "source_of" in message:
                _send(tunnel, source=_own_source(message["source_of"]))
            elif "prompt" in message:
                line = "continue" if dismissed else self._read_line(stop, message)
                _send(tunnel, line=line)
                if line is None:
                    _tell(stop, f"still waits. For its prompt, run: {message['attach']}")
                    return

    def _read_line(self, stop: Stop, request: dict[str, Any]) -> str | None:
        self._had_post_mortem = request["post_mortem"]
        line = keyboard.read_line(f"{_label(stop)} {_printable(request['prompt'])}", self._over)
        self.input_ended = line is None
        if line is None and request["post_mortem"]:
            return "continue"
        return line and line.removeprefix("\ufeff").removesuffix("\r")


def _receive(tunnel: Tunnel, messages: queue.SimpleQueue[dict[str, Any] | None]) -> None:
    try:
        with contextlib.suppress(OSError, ValueError):
            while True:
                messages.put(tunnels.read_message(tunnel.receive))
    finally:
        messages.put(None)


def _send(tunnel: Tunnel, **message: str | None) -> None:
    with contextlib.suppress(OSError):  # Receiving ends too.
        tunnel.send(tunnels.encode_message(message))


def _own_source(file: str) -> str:
    """The text of the caller's script or of a notebook's cell. A rank can read no other file."""
    entry = linecache.cache.get(file, ())
    is_cell = len(entry) == 4 and entry[1] is None
    if not (is_cell or file == getattr(sys.modules.get("__main__"), "__file__", None)):
        return ""
    text = "".join(linecache.getlines(file))
    return text if len(text) <= debugger.MAX_CHARACTERS else ""


def _label(stop: Stop) -> str:
    role = "" if stop.role in ("", debugger.DEFAULT_ROLE) else f"{stop.role} "
    return f"[{role}rank {stop.rank}]"


def _printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _tell(stop: Stop, what: str) -> None:
    print(f"{_label(stop)} {what}", file=sys.stderr, flush=True)
