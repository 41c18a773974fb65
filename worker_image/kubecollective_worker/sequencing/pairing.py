"""Decides whether all that a call began has paired with operations of the same call.

Each rank reports a `Tally` for each of its process groups. The work here is linear in their number.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from kubecollective_worker.contracts.calls import LinkUse, RankOutcome, Tally
from kubecollective_worker.contracts.ranks import name_ranks

_SAME_CALL = "A send and its receive belong in one call"
_THREADS = "Join such a thread within its call, or give it a dist.new_group() that only it uses"


@dataclass(frozen=True)
class Unpaired:
    """An operation that has paired with another call's, or could."""

    #: A clause with no full stop.
    what: str
    #: The rank to blame, if that is known.
    rank: int | None = None
    #: What to change, as a sentence with no full stop.
    advice: str = ""


_CROSSED = Unpaired(
    "operations that different calls began have paired with each other, as when a call leaves a "
    "thread running, so what they delivered cannot be trusted",
    advice=_THREADS,
)


def in_role(outcomes: Mapping[int, RankOutcome], world_size: int) -> Unpaired | None:
    """What is unpaired in the role's own process groups. `outcomes` has every rank called."""
    if len(outcomes) < world_size:
        return _in_call_to_one_rank(outcomes)
    by_group: dict[str, dict[int, Tally]] = defaultdict(dict)
    untallied: set[str] = set()
    for rank, outcome in outcomes.items():
        for group, tally in outcome.tallies.items():
            by_group[group][rank] = tally
        untallied.update(outcome.unfinished)
    threads_left = any(outcome.threads_left for outcome in outcomes.values())
    for group, by_rank in by_group.items():
        tallies = by_rank.values()
        collectives, messages = _compare(tallies)
        if _Pairing.CROSSED in (collectives, messages):
            return _CROSSED
        if _Pairing.OPEN not in (collectives, messages):
            continue
        if any(tally.used and not (tally.by_threads and threads_left) for tally in tallies):
            if collectives is _Pairing.OPEN:
                counts = {rank: tally.collectives for rank, tally in by_rank.items()}
                return _behind(outcomes, group, counts) or _CROSSED
            return _unmatched(by_rank)
        if _runs_cross(tallies):
            return _CROSSED
    for group in untallied & unequal_groups(outcomes) if untallied else ():
        counts = {rank: outcome.entered.get(group, 0) for rank, outcome in outcomes.items()}
        return _behind(outcomes, group, counts)
    return None


def on_links(uses: Iterable[LinkUse]) -> Unpaired | None:
    """What is unpaired on the links between roles. `uses` is of all the roles in the call.

    If some of a link's ranks are not in the call, they take part through calls of their own. Then
    it is enough that the operations of this call have ended.
    """
    by_link: dict[tuple[str, int], list[LinkUse]] = defaultdict(list)
    for use in uses:
        by_link[use.name, use.epoch].append(use)
    for (name, _), link in by_link.items():
        tallies = [use.tally for use in link]
        if len(link) < tallies[0].size:
            if left := next((use for use in link if use.unfinished), None):
                return Unpaired(
                    f"rank {left.rank} of role {left.role} returned before its operation on the "
                    f"link {name!r} had ended",
                    left.rank,
                    "Call wait() on it before the function returns",
                )
        elif any(tally.used for tally in tallies) and set(_compare(tallies)) != {_Pairing.PAIRED}:
            return Unpaired(
                f"the operations of this call on the link {name!r} did not all pair with each "
                "other, so what it delivered cannot be trusted",
                advice="Each needs its counterpart in the same call, and none may be left from an "
                "earlier call or its threads",
            )
    return None


def unequal_groups(outcomes: Mapping[int, RankOutcome]) -> set[str]:
    """The process groups in which, by torch's count, some members entered more than others."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    entered = Counter(pair for outcome in outcomes.values() for pair in outcome.entered.items())
    for (group, count), ranks in entered.items():
        counts[group][count] = ranks
    replies = [outcome.reply for outcome in outcomes.values() if outcome.reply]
    members = Counter(group for reply in replies for group in reply.groups)
    silent = len(outcomes) - len(replies)  # These could be members of any group.
    return {
        group
        for group, seen in counts.items()
        if len(seen) > 1
        or seen.total() < (members[group] + silent if members[group] else len(outcomes))
    }


class _Pairing(Enum):
    PAIRED = auto()
    #: Some operations have no counterpart yet.
    OPEN = auto()
    #: All have one, but some of another call.
    CROSSED = auto()


def _compare(tallies: Collection[Tally]) -> tuple[_Pairing, _Pairing]:
    """How one group's collectives have paired, and how its sends and receives have."""
    records = Counter(
        (t.size, t.collectives, t.collective_origins) for t in tallies if t.collectives
    )
    counts: Counter[tuple[int, int]] = Counter()
    for (size, count, _), ranks in records.items():
        counts[size, count] += ranks
    # A multiple of the size, because the parts of a split group may share its name.
    if any(ranks % size for (size, _), ranks in counts.items()):
        collectives = _Pairing.OPEN
    elif any(ranks % size for (size, _, _), ranks in records.items()):
        collectives = _Pairing.CROSSED
    else:
        collectives = _Pairing.PAIRED
    if sum(tally.messages for tally in tallies):
        return collectives, _Pairing.OPEN
    crossed = sum(tally.message_origins for tally in tallies)
    return collectives, _Pairing.CROSSED if crossed else _Pairing.PAIRED


def _runs_cross(tallies: Collection[Tally]) -> bool:
    """Whether ranks have different calls at one position, or begin one call at different ones."""
    if any(len(tallies) > tally.size for tally in tallies):  # The parts of a split group.
        return False
    ends: dict[tuple[int, ...], dict[tuple[int, str], int]] = defaultdict(dict)
    for run in (run for tally in tallies for run in tally.runs if run.start < run.end):
        known = ends[run.sequence]
        known[run.start, run.call] = max(run.end, known.get((run.start, run.call), 0))
    return any(
        len({call for _, call in known}) < len(known)
        or any(known[earlier] > later[0] for earlier, later in pairwise(sorted(known)))
        for known in ends.values()
    )


def _in_call_to_one_rank(outcomes: Mapping[int, RankOutcome]) -> Unpaired | None:
    for rank, outcome in outcomes.items():
        used = [tally for tally in outcome.tallies.values() if tally.used and tally.size > 1]
        if any(tally.routes != {} for tally in used):
            what = f"rank {rank} began a send or a receive in a call to it alone"
            return Unpaired(what, rank, _SAME_CALL)
        groups = outcome.reply.groups if outcome.reply else ()
        if used or any(outcome.entered.get(group) for group in groups):
            what = f"rank {rank} began a collective in a call to it alone"
            return Unpaired(what, rank, "Call all the ranks")
    return None


def _behind(
    outcomes: Mapping[int, RankOutcome], group: str, counts: Mapping[int, int]
) -> Unpaired | None:
    """Names the members that have begun fewer collectives than others, and blames the minority."""
    members = [rank for rank, each in outcomes.items() if each.reply and group in each.reply.groups]
    most = max(counts.values())
    if not (behind := [rank for rank in members or outcomes if counts.get(rank, 0) < most]):
        return None
    ahead = [rank for rank, count in counts.items() if count == most]
    what = f"{name_ranks(behind)} returned without a collective that {name_ranks(ahead)} began"
    return Unpaired(what, min(ahead if len(ahead) < len(behind) else behind))


def _unmatched(tallies: Mapping[int, Tally]) -> Unpaired:
    """Names the ranks whose sends or receives have no counterpart."""
    if any(tally.routes is None for tally in tallies.values()):
        what = "the sends and receives of this call did not all pair with each other"
        return Unpaired(what, advice=_SAME_CALL)
    routes = {rank: tally.routes or {} for rank, tally in tallies.items()}
    balance: Counter[int] = Counter()
    for own in routes.values():
        balance.update(own)
    for sign, what in ((1, "a send that no rank received"), (-1, "a receive that no send matched")):
        if ranks := [
            rank
            for rank, own in routes.items()
            if any(sign * count > 0 and sign * balance[route] > 0 for route, count in own.items())
        ]:
            return Unpaired(f"{name_ranks(ranks)} returned with {what}", min(ranks), _SAME_CALL)
    return Unpaired(
        "a send or a receive that began outside this call, as in a thread that an earlier call "
        "left running, has no counterpart, so what this call received cannot be trusted",
        advice=_THREADS,
    )
