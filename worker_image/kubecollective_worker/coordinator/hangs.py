"""Finds, in the ranks' stacks, those that the others are waiting for. All functions are pure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kubecollective_worker.contracts.heartbeat import Join, RankStack
from kubecollective_worker.contracts.ranks import name_ranks

_NAMED_RANKS = 8
_SHOWN_STACKS = 4


def missing_from_collectives(stacks: Sequence[RankStack]) -> list[RankStack]:
    """The ranks that have not entered a collective in which others wait."""
    by_rank = {stack.rank: stack for stack in stacks}
    # Groups that one call has split off may share a name, but no member.
    groups = {
        (name, members[0]): members
        for stack in stacks
        for name, members in stack.waiting_in.items()
        if members
    }
    missing = {
        member
        for (name, _), members in groups.items()
        for member in members
        if member in by_rank and name not in by_rank[member].waiting_in
    }
    return [by_rank[rank] for rank in sorted(missing)]


def missing_from_join(
    stacks: Sequence[RankStack], seconds: float = 0.0
) -> tuple[Join, list[RankStack]] | None:
    """The first group that has been waiting `seconds` for some of its ranks, and those ranks."""
    by_rank = {stack.rank: stack for stack in stacks}
    joins = {
        (join.number, join.members[0]): join
        for stack in stacks
        if (join := stack.join) and join.members and join.seconds >= seconds
    }
    for _, join in sorted(joins.items()):
        members = (by_rank[rank] for rank in join.members if rank in by_rank)
        if missing := [stack for stack in members if _has_not_reached(stack, join)]:
            return join, missing
    return None


def to_blame(missing: Sequence[RankStack]) -> Sequence[RankStack]:
    """Those of the missing ranks that wait for nobody themselves, or else all."""
    return [stack for stack in missing if not (stack.waiting_in or stack.join)] or missing


def where(stacks: Sequence[RankStack]) -> str:
    """For example "rank 3 at train.py:7 in load; rank 5 at ...". It names only a few."""
    lines = [f"rank {stack.rank} at {stack.line}" for stack in stacks[:_NAMED_RANKS]]
    if len(stacks) > _NAMED_RANKS:
        lines.append(f"and {len(stacks) - _NAMED_RANKS} more")
    return "; ".join(lines)


def places(stacks: Sequence[RankStack]) -> str:
    """For example "rank 3 at data.py:7 in load; ranks 0-2 at ...", with the rarest line first."""
    groups = _grouped(stacks, lambda stack: stack.line)
    lines = [f"{name_ranks(ranks)[:200]} at {line}" for line, ranks in groups[:_NAMED_RANKS]]
    return "; ".join(lines + ["and more"] * (len(groups) > _NAMED_RANKS)) or "no rank answers"


def distinct_stacks(stacks: Sequence[RankStack], most: int) -> str:
    """The few rarest stacks, each under its ranks, in at most so many characters."""
    groups = _grouped(stacks, lambda stack: stack.stack)[:_SHOWN_STACKS]
    parts = []
    for text, ranks in groups:
        title = f"{name_ranks(ranks)[:200]}:\n"
        room = most // len(groups) - len(title) - 2
        parts.append(title + (text if len(text) <= room else text[-room:].partition("\n")[2]))
    return "\n\n".join(parts)


def _grouped(
    stacks: Sequence[RankStack], key: Callable[[RankStack], str]
) -> list[tuple[str, list[int]]]:
    groups: dict[str, list[int]] = {}
    for stack in stacks:
        groups.setdefault(key(stack), []).append(stack.rank)
    return sorted(groups.items(), key=lambda group: len(group[1]))


def _has_not_reached(stack: RankStack, join: Join) -> bool:
    # The counts differ where only a group's members create it, with `use_local_synchronization`.
    in_same_call = stack.join is not None and stack.join.members == join.members
    return stack.groups_begun < join.number and not in_same_call
