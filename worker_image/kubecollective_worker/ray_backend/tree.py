"""Merges one small value from each pod, up and down a tree of leaders, in 2 log(pods) hops."""

import pickle
from collections.abc import Callable
from typing import TypeVar

from .channel import Channel
from .layout import Layout

T = TypeVar("T")


def tree(pod: int, pods: int) -> tuple[list[int], int | None, bool]:
    """A pod's children, nearest first; its parent; and whether the two are the tree's top pair.

    The tree is binomial except at the top: the roots of its two halves are each other's parent and
    exchange their values, which saves a hop.
    """
    children: list[int] = []
    span = 1
    while span < pods:
        if 2 * span >= pods:
            return children, pod ^ span, True
        if pod & span:
            return children, pod - span, False
        if pod + span < pods:
            children.append(pod + span)
        span *= 2
    return children, None, False


def merge_all(layout: Layout, channel: Channel, value: T, merge: Callable[[T, T], T]) -> T:
    """Give every leader all leaders' values, merged in the order of their pods."""
    children, parent, is_top_pair = tree(layout.pod, len(layout.pods))
    assert parent is not None

    def send(pod: int) -> None:
        channel.exchange(layout.pods[pod][0], pickle.dumps(value), receive=False)

    def receive(pod: int, own: bytes | None = None) -> T:
        received: T = pickle.loads(channel.exchange(layout.pods[pod][0], own, receive=True))
        return received

    for child in children:
        value = merge(value, receive(child))
    if is_top_pair:
        other = receive(parent, pickle.dumps(value))
        value = merge(value, other) if layout.pod < parent else merge(other, value)
    else:
        send(parent)
        value = receive(parent)
    for child in reversed(children):
        send(child)
    return value
