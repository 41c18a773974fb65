"""Waits for the work on a rank's GPUs, which is also how a GPU that has failed is found."""

from __future__ import annotations

import math
import threading
import time

from kubecollective_worker.backends import cuda
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import DEVICE_FAILED
from kubecollective_worker.contracts.ranks import RankInfo

#: An interrupt reaches a thread other than the main one only between two waits.
_WAKE_SECONDS = 0.05


def wait(info: RankInfo, seconds: float = math.inf) -> bool:
    """Whether all that is queued on the rank's GPUs has ended, after at most `seconds`.

    CUDA's own wait has no timeout and ignores signals, so another thread does it.
    """
    used = [index for index in info.gpus if cuda.in_use(index)]
    if not used:
        return True
    failures: list[str] = []
    waiter = threading.Thread(target=_synchronize, args=(used, failures), daemon=True)
    waiter.start()
    deadline = time.monotonic() + seconds
    while waiter.is_alive():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        waiter.join(min(left, _WAKE_SECONDS))
    if failures:
        raise FormationError(DEVICE_FAILED, failures[0])
    return True


def _synchronize(indexes: list[int], failures: list[str]) -> None:
    """An error that repeats, as after a device-side assert, lasts as long as the process."""
    for index in indexes:
        if _error(index) and (error := _error(index)):
            failures.append(f"its process can no longer use GPU {index}: {error}")


def _error(index: int) -> str:
    try:
        cuda.synchronize(index)
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""
