"""The end of one attempt's output, which outlives its pods, and the line that marks its start."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

#: The output that is kept of one attempt: for the rank that failed first, for rank 0, and for each
#: of the lowest other ranks.
FAILED_RANK_BYTES = 64 << 10
FIRST_RANK_BYTES = 32 << 10
OTHER_RANK_BYTES = 4 << 10
OTHER_RANKS = 15
MAX_PACKED_BYTES = 256 << 10
#: The key in a Secret.
KEY = "log.json.gz"

#: Matches `attempt_heading`. The group is the epoch.
ATTEMPT_HEADING = re.compile(r"\[kubecollective\] The job starts, in epoch (\d+)\.")
_MAX_UNPACKED_BYTES = 4 << 20


class RankLog(NamedTuple):
    rank: int
    pod: str
    text: str


def attempt_heading(epoch: int) -> str:
    """The line that comes before an attempt's output in a pod's log."""
    return f"[kubecollective] The job starts, in epoch {epoch}.\n"


def wanted_bytes(world_size: int, failed_rank: int | None) -> dict[int, int]:
    """How much to keep of each rank's output, with the failed rank first."""
    failed = {} if failed_rank is None else {failed_rank: FAILED_RANK_BYTES}
    others = dict.fromkeys(range(1, min(world_size, OTHER_RANKS + 1)), OTHER_RANK_BYTES)
    return failed | {0: FIRST_RANK_BYTES} | others | failed


def pack(logs: Iterable[RankLog]) -> bytes:
    return gzip.compress(json.dumps(list(logs), ensure_ascii=False).encode(errors="replace"))


def unpack(data: bytes) -> list[RankLog]:
    """Raises `ValueError` for what `pack` did not make."""
    try:
        with gzip.open(io.BytesIO(data)) as file:
            entries = json.loads(file.read(_MAX_UNPACKED_BYTES))
        return [RankLog(int(r), str(pod), str(text)) for r, pod, text, *_ in entries]
    except (OSError, EOFError, TypeError, zlib.error) as error:
        raise ValueError(str(error)) from None
