"""Tells an observer of each operation on a group, as torch's hooks do for its own groups."""

import functools
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, Protocol

from .work import Work

_Method = Callable[..., Work]


class Observer(Protocol):
    """It is called on the thread that begins the operation, and may refuse it by raising."""

    def collective(self) -> None:
        """A collective is about to begin."""

    def begun(self, work: Any) -> None:
        """That collective has begun."""

    def message(
        self, sends: bool, peer: int | None, tag: Hashable, begin: Callable[[], Any]
    ) -> Any:
        """Begin a send or a receive with `begin`, and return its work."""


def observed_collective(method: _Method) -> _Method:
    @functools.wraps(method)
    def observed(group: Any, *args: Any) -> Any:
        if (observer := group.observer) is None:
            return method(group, *args)
        observer.collective()
        work = method(group, *args)
        observer.begun(work)
        return work

    return observed


def observed_message(method: _Method) -> _Method:
    """For the methods `send` and `recv`."""

    @functools.wraps(method)
    def observed(group: Any, tensors: Any, peer: int | None, tag: Hashable = 0) -> Any:
        begin = functools.partial(method, group, tensors, peer, tag)
        if group.observer is None:
            return begin()
        return group.observer.message(method.__name__ == "send", _plain(peer), _plain(tag), begin)

    return observed


def _plain(value: Any) -> Any:
    """numpy's integers as Python's."""
    return int(value) if isinstance(value, Integral) else value
