"""Measures how much memory some work takes in this process, beyond what it holds already."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path


def extra_bytes(work: Callable[[], object]) -> int:
    """By how much `work` raises the peak of resident memory, once all that is free is gone."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
