"""Converts between Kubernetes' RFC 3339 timestamps and Unix time."""

from __future__ import annotations

from datetime import datetime, timezone


def timestamp(moment: float, precision: str = "seconds") -> str:
    text = datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec=precision)
    return text.replace("+00:00", "Z")


def seconds(text: str | None) -> float:
    """Return the Unix time of a timestamp, or 0 if it is missing."""
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else 0.0
