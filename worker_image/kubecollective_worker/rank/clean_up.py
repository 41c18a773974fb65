"""Tells when an interrupt would skip a `with` block's clean-up, and so must wait a moment.

That is no rare accident. A signal waits while its thread is blocked in a collective. When that
fails, the first Python code to run is the innermost `__exit__`. If that is of `torch.no_grad()`,
and the interrupt ends it, gradients stay off for every later call.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType

#: How long an interrupt waits at most. Clean-up can block too.
SECONDS = 0.25


def is_under_way(frame: FrameType | None) -> bool:
    """Whether this thread handles an exception, or at `frame`, enters or leaves a `with` block."""
    names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame)) if frame else ()
    return sys.exc_info()[1] is not None or any(name in ("__enter__", "__exit__") for name in names)
