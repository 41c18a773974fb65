"""What each rank believes that a collective is, and what to say when they differ.

Every collective starts with the same steps whatever its kind and size, and those steps compare
headers. So ranks that disagree find out together, before any tensor changes, and stay in step.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence

from .roster import name_ranks
from .segment import HEADER_BYTES


class Disagreement(RuntimeError):
    """Raised on every rank. The group can still be used."""


@functools.lru_cache(maxsize=1024)
def header(call: str) -> bytes:
    encoded = call.encode()
    if len(encoded) > HEADER_BYTES:
        suffix = f"... (digest {hashlib.sha256(encoded).hexdigest()[:16]})".encode()
        encoded = encoded[: HEADER_BYTES - len(suffix)] + suffix
    return encoded.ljust(HEADER_BYTES)


def describe(count: int | Sequence[int], dtype: object) -> str:
    if not isinstance(count, int) and len(set(count)) == 1:
        count = count[0]
    return f"{count} x {str(dtype).removeprefix('torch.')}"


def callers(ranks: Sequence[int], headers: Sequence[bytes]) -> dict[bytes, list[int]]:
    found: dict[bytes, list[int]] = {}
    for rank, each in zip(ranks, headers, strict=True):
        found.setdefault(each.rstrip(), []).append(rank)
    return found


def disagreement(subject: str, calls: Mapping[bytes, Sequence[int]]) -> Disagreement:
    said = "; ".join(
        f"{name_ranks(ranks)} called {call.decode(errors='replace')}"
        for call, ranks in sorted(calls.items(), key=lambda item: min(item[1]))
    )
    return Disagreement(
        f"Ranks disagree on {subject}: {said}. "
        "Every rank must make the same calls in the same order."
    )


def check_sizes(number: int, sizes: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
    """`sizes[rank]` has the bytes that the rank sends to each rank, and expects from each."""
    for source, (sent, _) in enumerate(sizes):
        for destination, (_, expected) in enumerate(sizes):
            if sent[destination] != expected[source]:
                raise Disagreement(
                    f"Ranks disagree on collective {number}: rank {source} sends "
                    f"{sent[destination]} bytes to rank {destination}, which expects "
                    f"{expected[source]}. The sizes must match."
                )
