"""Collectives for any Python value, on any backend.

Each function leaves its argument alone and returns its result. `group` defaults to the world, and
`src` and `dst` are ranks within it. Ranks that disagree, or a value that cannot be pickled, raise
on every rank and leave the group usable.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from . import reducing
from .reducing import Op
from .wire import NOBODY, Wire

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]

T = TypeVar("T")


def all_reduce(value: T, op: Op = "sum", *, group: Any = None) -> T:
    """Combine all ranks' values, and return the result on every rank.

    A named `op` (sum, mean, product, min, max, and, or, xor) works leaf by leaf through dicts,
    lists and tuples. A function of two values gets whole values, in rank order.
    """
    result: T = reducing.reduce(Wire(group), value, op, None)
    return result


def reduce(value: T, op: Op = "sum", dst: int = 0, *, group: Any = None) -> T | None:
    """Like `all_reduce`, but only rank `dst` gets the result. The others get None."""
    result: T | None = reducing.reduce(Wire(group), value, op, dst)
    return result


def reduce_scatter(values: Sequence[T], op: Op = "sum", *, group: Any = None) -> T:
    """Return, on rank i, the combination of every rank's `values[i]`."""
    wire = Wire(group)

    def outgoing() -> Sequence[T]:
        reducing.check(op)
        return wire.one_each(values)

    result: T = reducing.fold(wire.route(f"reduce_scatter({reducing.name(op)})", outgoing), op)
    return result


def broadcast(value: Any = None, src: int = 0, *, group: Any = None) -> Any:
    """Return rank `src`'s value on every rank."""
    return Wire(group).broadcast(value, src)


def all_gather(value: T, *, group: Any = None) -> list[T]:
    """Return every rank's value, in rank order."""
    return Wire(group).all_gather("all_gather", value)


def gather(value: T, dst: int = 0, *, group: Any = None) -> list[T] | None:
    """Return every rank's value on rank `dst`, and None on the others."""
    return Wire(group).gather("gather", value, dst)


def scatter(values: Sequence[T] | None = None, src: int = 0, *, group: Any = None) -> T:
    """Return, on rank i, rank `src`'s `values[i]`."""
    wire = Wire(group)

    def outgoing() -> Sequence[Any]:
        return wire.one_each(values) if wire.checked(src) == wire.rank else [NOBODY] * wire.size

    result: T = wire.route(f"scatter(from rank {src})", outgoing)[src]
    return result


def all_to_all(values: Sequence[T], *, group: Any = None) -> list[T]:
    """Send `values[i]` to rank i, and return what each rank sent here."""
    wire = Wire(group)
    return wire.route("all_to_all", lambda: wire.one_each(values))


def barrier(*, group: Any = None) -> None:
    """Wait for every rank."""
    Wire(group).announce("barrier", lambda: None)


def send(value: Any, dst: int, *, group: Any = None) -> None:
    """Send a value to the rank that calls `recv`."""
    Wire(group).send(value, dst)


def recv(src: int, *, group: Any = None) -> Any:
    """Return the next value that rank `src` sends here."""
    return Wire(group).recv(src)
