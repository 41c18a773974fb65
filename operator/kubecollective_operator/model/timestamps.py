"""Converts between Kubernetes' RFC 3339 timestamps and Unix time."""

from __future__ import annotations

from datetime import datetime, timezone

from kubecollective.api.times import seconds as seconds


def timestamp(moment: float, precision: str = "seconds") -> str:
    text = datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec=precision)
    return text.replace("+00:00", "Z")
