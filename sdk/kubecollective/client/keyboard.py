"""Reads a line from the user with `input`, which a notebook replaces with its own."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


class Unwanted(BaseException):
    """The line is no longer needed. It is no Exception, which a notebook's `input` would catch."""


def read_line(prompt: str, unwanted: Callable[[], bool]) -> str | None:
    """The line, or None if no input is to be had. Only the main thread may call this.

    Raises `Unwanted` as soon as `unwanted()` is true.
    """
    with contextlib.suppress(AttributeError, ImportError, OSError, ValueError):
        if sys.stdin.isatty():
            if hasattr(os, "tcgetpgrp") and os.tcgetpgrp(sys.stdin.fileno()) != os.getpgrp():
                return None  # Reading would stop a process that runs in the background.
            import readline  # noqa: F401  It gives `input` a history, as in pdb.
    while True:
        try:
            with _interrupted_once(unwanted):
                return input(prompt)
        except UnicodeDecodeError as error:
            print(f"That input is not {error.encoding} text, and was not sent.", file=sys.stderr)
        except (EOFError, OSError, RuntimeError, ValueError):
            print(flush=True)
            return None


@contextlib.contextmanager
def _interrupted_once(unwanted: Callable[[], bool]) -> Iterator[None]:
    """Only a signal ends a wait in `input`. Where there are none, it lasts until the next line."""
    if not hasattr(signal, "pthread_kill"):
        yield
        return
    over, reader = threading.Event(), threading.get_ident()

    def on_signal(*_: object) -> None:
        if not over.is_set() and unwanted():
            over.set()
            raise Unwanted

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if unwanted():
                signal.pthread_kill(reader, signal.SIGURG)

    # A process ignores this signal by default, so one that comes late does no harm.
    before = signal.signal(signal.SIGURG, on_signal)
    try:
        threading.Thread(target=watch, name="kubecollective-prompt", daemon=True).start()
        yield
    finally:
        over.set()
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
