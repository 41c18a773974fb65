"""Recognizes a backend's own message that a peer went away, or kept it waiting.

Gloo raises a plain RuntimeError, and NCCL's watchdog ends the process, so text is all there is.
Each pattern includes a mark of the library, because "Connection reset by peer" alone may as well
come from the user's storage. A script chooses its own backend, so the patterns cover them all.
"""

from __future__ import annotations

import re

from kubecollective_worker.contracts.heartbeat import Fault

_CLOSED = r"(connection (closed|reset) by|broken pipe|socket (unexpectedly )?closed)"
_PEER_ERROR = re.compile(
    # Gloo
    rf"gloo/transport/\S+\] ((read|write|writev) |.*{_CLOSED})"
    # the store
    rf"|(DistNetworkError|\[c10d\]|TCPStore).*({_CLOSED}|failed to recv, got 0 bytes)"
    # NCCL
    rf"|(NCCL WARN|socketProgress).*{_CLOSED}"
    r"|remote process exited"
    r"|ncclRemoteError"
    r"|NCCL communicator was aborted"
    # ray
    r"|a peer is gone",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(
    # Gloo
    r"Timed out waiting \d+ms for"
    # the store, in `init_process_group` and `new_group`
    r"|Timed out after \d+ seconds waiting for clients"
    r"|The client socket has timed out after \d+"
    r"|wait timeout after \d+ms, keys"
    # NCCL, in both of torch's implementations
    r"|caught collective operation timeout"
    # nccl2: in the watchdog's log, as it ends the process, and at the next collective
    r"|Operation timed out after \d+ ms\b"
    r"|Aborting process on rank \d+ due to timeout"
    r"|NCCL operation timed out"
)
#: Gloo aborts the rank that receives more than it expected. The group has the two sizes.
SIZE_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes\.? ?(\d+ vs \d+)?")


def is_peer_error(text: str) -> bool:
    """Whether an error, or the end of a log, says that a peer went away."""
    return _PEER_ERROR.search(text) is not None


def is_timeout(text: str) -> bool:
    """Whether it says that the backend gave up waiting for a peer."""
    return _TIMEOUT.search(text) is not None


def fault(text: str) -> Fault:
    """Whose fault the error is."""
    if is_timeout(text):
        return Fault.TIMEOUT
    return Fault.PEER if is_peer_error(text) else Fault.OWN
