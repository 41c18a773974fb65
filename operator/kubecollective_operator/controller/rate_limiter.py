"""A token bucket: allows a burst at once, and after that a steady rate."""

from __future__ import annotations

import time
from dataclasses import dataclass


@dataclass
class RateLimiter:
    burst: int
    per_second: float
    _bucket_full_at: float = 0.0

    def delay(self) -> float:
        """Count one operation, and return how many seconds to wait before the next."""
        now = time.monotonic()
        self._bucket_full_at = max(self._bucket_full_at, now) + 1 / self.per_second
        return max(0.0, self._bucket_full_at - now - self.burst / self.per_second)
