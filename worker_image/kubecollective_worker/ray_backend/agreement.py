"""Detects and reports ranks that call different collectives, or the same with other arguments.

A header describes a call, such as "all_reduce(SUM, 4 x float32)". Every collective starts with the
same steps whatever its kind and size, and those steps compare headers. So ranks that disagree find
out together, before any tensor changes, and stay in step.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence

from kubecollective_worker.contracts.ranks import name_ranks

from .segment import HEADER_BYTES


class Disagreement(RuntimeError):
    """The ranks made mismatched calls. It is raised on all, and the group can still be used."""


@functools.lru_cache(maxsize=1024)
def header(call: str) -> bytes:
    """Encode a call's description in `HEADER_BYTES`. A longer one ends in a digest."""
    encoded = call.encode()
    if len(encoded) > HEADER_BYTES:
        suffix = f"... (digest {hashlib.sha256(encoded).hexdigest()[:16]})".encode()
        encoded = encoded[: HEADER_BYTES - len(suffix)] + suffix
    return encoded.ljust(HEADER_BYTES)


def describe(count: int | Sequence[int], dtype: object) -> str:
    """Format element counts and a dtype, as in "4 x float32"."""
    if not isinstance(count, int) and len(set(count)) == 1:
        count = count[0]
    return f"{count} x {str(dtype).removeprefix('torch.')}"


def ranks_by_header(ranks: Sequence[int], headers: Sequence[bytes]) -> dict[bytes, list[int]]:
    found: dict[bytes, list[int]] = {}
    for rank, each in zip(ranks, headers, strict=True):
        found.setdefault(each.rstrip(), []).append(rank)
    return found


def disagreement(subject: str, calls: Mapping[bytes, Sequence[int]]) -> Disagreement:
    details = "; ".join(
        f"{name_ranks(ranks)} called {call.decode(errors='replace')}"
        for call, ranks in sorted(calls.items(), key=lambda item: min(item[1]))
    )
    return Disagreement(
        f"Ranks disagree on {subject}: {details}. "
        "Every rank must make the same calls in the same order."
    )


def check_sizes(number: int, sizes: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
    """Raise unless each rank sends what its peer expects in collective `number`.

    `sizes[rank]` has the bytes that the rank sends to each rank, and expects from each.
    """
    for source, (sent, _) in enumerate(sizes):
        for destination, (_, expected) in enumerate(sizes):
            if sent[destination] != expected[source]:
                raise Disagreement(
                    f"Ranks disagree on collective {number}: rank {source} sends "
                    f"{sent[destination]} bytes to rank {destination}, which expects "
                    f"{expected[source]}. The sizes must match."
                )
