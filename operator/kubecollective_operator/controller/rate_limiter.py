"""Lets a burst through at once, and holds whatever goes on and on to a steady rate."""

from __future__ import annotations

import time
from dataclasses import dataclass


@dataclass
class RateLimiter:
    burst: int
    per_second: float
    _paid_until: float = 0.0

    def delay(self) -> float:
        """Count one more, and return how long to wait before the next."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + 1 / self.per_second
        return max(0.0, self._paid_until - now - self.burst / self.per_second)
