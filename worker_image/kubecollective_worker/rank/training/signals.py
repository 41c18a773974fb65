"""Lets an exception from a script's signal handler through code that catches its own errors."""

from __future__ import annotations

import signal
import traceback

from kubecollective_worker.rank import stack


def raise_if_from_handler(error: Exception) -> None:
    """A handler may raise anywhere, and that exception is meant for the script.

    Tracking calls only Python's code, torch's and ours. Any other was run by a signal.
    """
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        of_torch = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        if frame.f_code in handlers or not (
            of_torch or stack.is_plumbing(frame.f_code.co_filename)
        ):
            raise error
