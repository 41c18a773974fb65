"""Recognizes, by its text, an error that is only the effect of another rank's failure.

When one rank dies or hangs, its peers fail too, often before the cause is seen. A job's script
chooses its own backend, and a log does not say which, so the patterns cover all backends.
"""

from __future__ import annotations

import re

_PEER_ERROR = re.compile(
    # Gloo and the store
    r"connection (closed|reset) by (remote )?peer"
    r"|broken pipe"
    r"|socket (unexpectedly )?closed"
    r"|gloo/transport/tcp/\w+\.cc:\d+\] (read|write|writev) "
    r"|failed to recv, got 0 bytes"
    # NCCL
    r"|remote process exited"
    r"|ncclRemoteError"
    r"|NCCL communicator was aborted"
    # ray
    r"|peer is gone",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(
    # Gloo
    r"Timed out waiting \d+ms for"
    # NCCL, in both of torch's implementations
    r"|caught collective operation timeout"
    # nccl2: in the watchdog's log, as it ends the process, and at the next collective
    r"|Operation timed out after \d+ ms\b"
    r"|Aborting process on rank \d+ due to timeout"
    r"|NCCL operation timed out"
)


def is_peer_error(text: str) -> bool:
    """Whether an error, or the end of a log, says that a peer went away."""
    return _PEER_ERROR.search(text) is not None


def is_timeout(text: str) -> bool:
    """Whether it says that the backend gave up waiting for a peer."""
    return _TIMEOUT.search(text) is not None
