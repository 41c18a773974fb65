"""Chooses which of a role's pods hold its ranks. All functions here are pure.

A member keeps its place while the role's size stays. A lost one's place goes to another pod at
once. Without one, the role waits, and then goes on smaller if it may. It grows only with pods that
have been ready for a while, and waits longer each time that growing did not last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kubecollective_worker.contracts import placement

#: How long a pod must have been ready before the role grows with it.
GROW_AFTER_SECONDS = 10.0
#: If the role shrinks within this time of growing, that wait doubles, up to this time.
STABLE_SECONDS = 600.0
#: Pods that could join wait for those just behind them, up to so many times as long.
_BATCH_FACTOR = 3


@dataclass(frozen=True)
class Sizes:
    """The numbers of pods that a role may run on."""

    least: int
    most: int
    step: int = 1
    #: How long it waits for a missing pod.
    shrink_after: float = 0.0

    def fit(self, pods: int) -> int:
        """The largest size that needs no more pods than these, or 0."""
        extra = min(pods, self.most) - self.least
        return self.least + extra - extra % self.step if extra >= 0 else 0


@dataclass(frozen=True)
class Pod:
    uid: str
    #: As in `placement.Candidate`.
    location: tuple[str, ...]
    #: It answers, and nothing speaks against it.
    usable: bool = True
    #: It has a node, and has yet to join.
    starting: bool = False
    #: Since when it has waited outside the world, with its check passed.
    ready_since: float = math.inf


@dataclass(frozen=True)
class Membership:
    #: The uid of the pod in each place, in the order of the ranks. Empty where it is gone.
    pods: tuple[str, ...] = ()
    #: Whether an epoch can form on them.
    complete: bool = False
    #: It has not had its least size since it was last complete, or has never been complete.
    was_below_least: bool = True
    #: Since when it has waited for pods that it could do without.
    waiting_since: float | None = None
    resized_at: float = -math.inf
    grown_at: float = -math.inf
    grow_after: float = GROW_AFTER_SECONDS


def choose(
    current: Membership, pods: Sequence[Pod], sizes: Sizes, now: float, may_grow: bool = True
) -> Membership:
    """The next membership. Without `may_grow`, one that still works is not made larger."""
    if current.resized_at == current.grown_at <= now - STABLE_SECONDS:
        current = replace(current, grow_after=GROW_AFTER_SECONDS)
    usable = {pod.uid for pod in pods if pod.usable}
    size = (sizes.fit(len(current.pods)) or sizes.least) if current.pods else sizes.most
    if len(usable) >= size:
        if may_grow or not usable.issuperset(current.pods):
            size = max(size, _size_to_grow_to(current, pods, sizes, now))
        return _of_size(size, current, pods, now)

    known = {pod.uid for pod in pods}
    places = tuple(uid if uid in known else "" for uid in current.pods)
    waiting = replace(current, pods=places, complete=False)
    if not (size := sizes.fit(len(usable))):
        return replace(waiting, was_below_least=True, waiting_since=None)
    since = now if current.waiting_since is None else current.waiting_since
    patience = sizes.shrink_after
    if current.was_below_least:  # Only pods that are on their way are worth a wait.
        patience = max(patience, GROW_AFTER_SECONDS) if _size_with_all(pods, sizes) > size else 0
    if now < since + patience:
        return replace(waiting, waiting_since=since)
    flapped = now - current.grown_at < STABLE_SECONDS
    grow_after = min(2 * current.grow_after, STABLE_SECONDS) if flapped else GROW_AFTER_SECONDS
    return replace(_of_size(size, current, pods, now), grow_after=grow_after)


def moved(current: Membership, uid: str, pods: Sequence[Pod]) -> Membership:
    """A member changes places with the nearest one on another node, or else with such a spare."""
    nodes = {pod.uid: pod.location[-1] for pod in pods}
    if uid not in current.pods or uid not in nodes:
        return current
    places, own = list(current.pods), current.pods.index(uid)
    others = (i for i, other in enumerate(places) if nodes.get(other, nodes[uid]) != nodes[uid])
    if (nearest := min(others, key=lambda index: abs(index - own), default=None)) is not None:
        places[own], places[nearest] = places[nearest], places[own]
    else:
        ready = (pod.uid for pod in pods if pod.usable and pod.ready_since < math.inf)
        places[own] = next((spare for spare in ready if nodes[spare] != nodes[uid]), uid)
    return replace(current, pods=tuple(places))


def _size_with_all(pods: Sequence[Pod], sizes: Sizes) -> int:
    return sizes.fit(sum(pod.usable or pod.starting for pod in pods))


def _size_to_grow_to(current: Membership, pods: Sequence[Pod], sizes: Sizes, now: float) -> int:
    members = set(current.pods)

    def size_with_those_ready_for(seconds: float) -> int:
        ready = (p for p in pods if p.uid in members or p.ready_since + seconds <= now)
        return sizes.fit(sum(pod.usable for pod in ready))

    if now < current.resized_at + current.grow_after:
        return 0
    size = size_with_those_ready_for(current.grow_after)
    overdue = size_with_those_ready_for(_BATCH_FACTOR * current.grow_after) > len(current.pods)
    return size if overdue or size == _size_with_all(pods, sizes) else 0


def _of_size(size: int, current: Membership, pods: Sequence[Pod], now: float) -> Membership:
    """Fill so many places. There must be enough usable pods."""
    complete = replace(current, complete=True, was_below_least=False, waiting_since=None)
    usable = {pod.uid: pod for pod in pods if pod.usable}
    kept = {uid: index for index, uid in enumerate(current.pods) if uid in usable}
    if len(kept) == len(current.pods) == size:
        return complete
    members = [usable[uid] for uid in kept]
    chosen = [*members, *_best_first([p for p in pods if p.uid not in kept], members)][:size]
    if current.pods and size != len(current.pods):
        # The members keep their order, as far as the topology allows.
        places = [pod.uid for pod in sorted(chosen, key=lambda pod: pod.location[:-1])]
        grown_at = now if size > len(current.pods) else current.grown_at
        return replace(complete, pods=tuple(places), resized_at=now, grown_at=grown_at)
    candidates = [placement.Candidate(pod.uid, pod.location) for pod in chosen]
    return replace(complete, pods=tuple(placement.assign(candidates, size, kept)))


def _best_first(others: Sequence[Pod], members: Sequence[Pod]) -> list[Pod]:
    """Those that are checked, then not beside a lost pod, then close to the members."""
    troubled = {pod.location for pod in others if not (pod.usable or pod.starting)}
    domains = {pod.location[:-1] for pod in members}
    return sorted(
        (pod for pod in others if pod.usable),
        key=lambda pod: (
            pod.ready_since == math.inf,
            pod.location in troubled,
            pod.location[:-1] not in domains,
            pod.ready_since,
        ),
    )
