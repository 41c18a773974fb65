"""Sends a large request through Ray's object store once, and not once for each rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: A request up to this size is sent to each rank as it is.
_INLINE_BYTES = 100_000


def shared_if_large(request: Any, share: Callable[[Any], Any]) -> Any:
    """The request, or a reference to it. `share` stores a value, as `ray.put` does."""
    return share(request) if getattr(request, "size", 0) > _INLINE_BYTES else request
