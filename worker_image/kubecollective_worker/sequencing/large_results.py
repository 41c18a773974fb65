"""Shares the limit on a call's results among its ranks, by what each has to return.

A rank returns a result at once if it is within an equal share of the limit. It holds a larger one
back, and reports only its size. Those are fetched if all results together are within the limit, so
no more than that ever travels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kubecollective_worker.contracts.calls import CallResult, RankOutcome, Request, ResultKind
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, result_refusal


def holders(outcomes: Mapping[int, RankOutcome]) -> list[int]:
    """The ranks that hold a result back."""
    return [rank for rank, each in outcomes.items() if each.reply and each.reply.held_bytes]


def refusal(outcomes: Mapping[int, RankOutcome]) -> CallResult | None:
    """The error of a call that has succeeded on every rank, if its results are too large."""
    sizes = {r: each.reply.held_bytes or len(each.reply.result) for r, each in outcomes.items()}
    if (total := sum(sizes.values())) <= MAX_RESULT_BYTES:
        return None
    largest = max(sorted(sizes), key=sizes.__getitem__)
    return CallResult(ResultKind.RAISED, result_refusal("the ranks' results are", total), largest)


def release(request: Request, wanted: bool) -> Request:
    """The request that makes a rank give up the result that it holds, and return it if `wanted`."""
    limit = MAX_RESULT_BYTES if wanted else 0
    return replace(request, payload=b"", code={}, max_result_bytes=limit, resume=True, release=True)


def with_result(outcome: RankOutcome, released: RankOutcome) -> RankOutcome:
    """A call's outcome, with the result from the answer to `release`, or None if it has none."""
    result = released.reply and released.reply.result
    return replace(outcome, reply=replace(outcome.reply, result=result, held_bytes=0))
