"""Sends a large request through Ray's object store once, and not once for each rank."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

#: A request up to this size is sent to each rank as it is.
_INLINE_BYTES = 100_000


class LargeRequests:
    def __init__(self, share: Callable[[Any], Any]) -> None:
        """`share` stores a value and returns a reference to it, as `ray.put` does."""
        self._share = share
        #: The latest large request and its reference.
        self._shared: tuple[Any, Any] = (None, None)

    def to_send(self, request: Any) -> Any:
        """Return the request itself, or for a large one, a reference that all its ranks share.

        A call is sent to all its ranks in one pass of the event loop, and is forgotten after it.
        """
        if getattr(request, "size", 0) <= _INLINE_BYTES:
            return request
        if self._shared[0] is not request:
            self._shared = (request, self._share(request))
            asyncio.get_running_loop().call_soon(setattr, self, "_shared", (None, None))
        return self._shared[1]
