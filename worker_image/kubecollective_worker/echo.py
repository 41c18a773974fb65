"""Tells the error of a victim from the error of a cause.

When one rank dies, its peers fail too, and often sooner than its death is seen. Their errors only
say that somebody else went away.
"""

from __future__ import annotations

import re

_ECHO = re.compile(
    r"connection (closed|reset) by (remote )?peer"
    r"|broken pipe"
    r"|socket (unexpectedly )?closed"
    r"|gloo/transport/tcp/\w+\.cc:\d+\] (read|write|writev) "
    r"|failed to recv, got 0 bytes"
    r"|remote process exited"
    r"|ncclRemoteError"
    r"|peer is gone",
    re.IGNORECASE,
)


def is_echo(text: str) -> bool:
    """Whether an error, or the end of a log, says that a peer went away."""
    return _ECHO.search(text) is not None
