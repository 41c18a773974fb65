"""Chooses the pods that hold the copies of each pod's snapshots. All functions here are pure.

Pods are given as a mapping from each uid to its node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

Targets = dict[str, list[str]]


def place(members: Mapping[str, str], spares: Mapping[str, str], copies: int) -> Targets:
    """For each member, the other pods that get a copy.

    They are on different nodes wherever that is possible, and otherwise at least different pods. A
    spare holds one only if it adds a node, or if there are too few members.
    """
    by_node = sorted(members, key=members.__getitem__)
    stride = max(Counter(members.values()).values(), default=0)
    if copies * stride <= len(by_node):  # Then every pod holds equally many.
        return {
            uid: [by_node[(index + copy * stride) % len(by_node)] for copy in range(1, copies)]
            for index, uid in enumerate(by_node)
        }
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


def for_stop(
    usual: Mapping[str, Sequence[str]], nodes: Mapping[str, str], staying: Sequence[str]
) -> Targets:
    """The same for the last snapshot, of which each part must be in a pod that stays."""
    stays = set(staying)
    targets = {uid: [pod for pod in pods if pod in stays] for uid, pods in usual.items()}
    load = Counter([*usual, *(pod for pods in targets.values() for pod in pods)])
    for uid, pods in targets.items():
        if staying and not pods and uid not in stays:
            # If its node is being drained, the other pods there will soon leave too.
            costs = {pod: (nodes[pod] == nodes[uid], load[pod]) for pod in staying}
            pods.append(min(staying, key=costs.__getitem__))
            load[pods[0]] += 1
    return targets
