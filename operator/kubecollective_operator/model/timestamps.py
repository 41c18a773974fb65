"""Between Kubernetes' timestamps and seconds since 1970."""

from __future__ import annotations

from datetime import datetime, timezone


def timestamp(moment: float, precision: str = "seconds") -> str:
    text = datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec=precision)
    return text.replace("+00:00", "Z")


def seconds(text: str | None) -> float:
    """A missing time reads as long ago."""
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else 0.0
