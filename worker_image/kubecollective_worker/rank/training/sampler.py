"""Samples the main thread's stack, to find where a slow rank spends its time."""

from __future__ import annotations

import collections
import threading
import time
import traceback

from kubecollective_worker.contracts.progress import SampledLine
from kubecollective_worker.host import threads
from kubecollective_worker.rank import stack

_INTERVAL_SECONDS = 0.011
_LEAST_SHARE = 0.02


def sample(seconds: float) -> list[SampledLine]:
    """The lines in which the main thread spends the next seconds."""
    times: dict[tuple[str, int], float] = collections.defaultdict(float)
    depths: dict[tuple[str, int], int] = {}
    main = threading.main_thread().ident or 0
    start = last = time.monotonic()
    while last - start < seconds:
        time.sleep(_INTERVAL_SECONDS)
        frames = traceback.walk_stack(threads.top_frames()[main])
        lines = [(frame.f_code.co_filename, line or 0) for frame, line in frames]
        found = {line: depth for depth, line in enumerate(reversed(lines))}
        depths |= found
        # Code that holds the GIL delays a sample, which so stands for more time.
        elapsed, last = time.monotonic() - last, time.monotonic()
        for line in found:
            times[line] += elapsed
    return [
        SampledLine(f"{file}:{line}", share, depths[file, line], stack.is_users(file))
        for (file, line), spent in times.items()
        if (share := spent / (last - start)) >= _LEAST_SHARE and not stack.is_plumbing(file)
    ]
