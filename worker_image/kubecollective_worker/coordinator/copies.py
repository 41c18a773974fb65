"""Chooses the pods that hold the copies of each pod's snapshots. All functions here are pure.

Pods are given as a mapping from each uid to its node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

Targets = dict[str, list[str]]


def place(members: Mapping[str, str], spares: Mapping[str, str], copies: int) -> Targets:
    """For each member, the other pods that get a copy.

    They are on different nodes wherever that is possible, and otherwise at least different pods. A
    spare holds one only if it adds a node, or if there are too few members.
    """
    by_node = sorted(members, key=members.__getitem__)
    if copies * max(Counter(members.values()).values(), default=0) <= len(members):
        return evenly(members, copies)
    nodes = {**members, **spares}
    load: Counter[str] = Counter()
    targets: Targets = {}
    for index, uid in enumerate(by_node):
        holders = [uid]
        candidates = [*by_node[index + 1 :], *by_node[:index], *spares]
        while candidates and len(holders) < copies:
            used = {nodes[holder] for holder in holders}
            costs = {pod: (nodes[pod] in used, pod in spares, load[pod]) for pod in candidates}
            holders.append(best := min(candidates, key=costs.__getitem__))
            candidates.remove(best)
            load[best] += 1
        targets[uid] = holders[1:]
    return targets


def evenly(members: Mapping[str, str], copies: int) -> Targets:
    """Every member holds equally many, even if some are then on the same node."""
    ring, stride = sorted(members, key=members.__getitem__), max(len(members) // copies, 1)
    distances = [copy * stride for copy in range(1, min(copies, len(ring)))]
    return {
        uid: [ring[(index + distance) % len(ring)] for distance in distances]
        for index, uid in enumerate(ring)
    }
