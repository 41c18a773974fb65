"""Collectives for any Python value, on any backend.

Each function returns its result and does not modify its input. `group` defaults to the world, and
`src` and `dst` are ranks within it. Ranks that disagree, or a value that cannot be pickled, raise
on every rank and leave the group usable.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from . import reducing
from .exchange import NO_VALUE, ValueExchange
from .reducing import Op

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
    result: T = reducing.reduce(ValueExchange(group), value, op, None)
    return result


def reduce(value: T, op: Op = "sum", dst: int = 0, *, group: Any = None) -> T | None:
    """Like `all_reduce`, but only rank `dst` gets the result. The others get None."""
    result: T | None = reducing.reduce(ValueExchange(group), value, op, dst)
    return result


def reduce_scatter(values: Sequence[T], op: Op = "sum", *, group: Any = None) -> T:
    """Return, on rank i, the combination of every rank's `values[i]`."""
    exchange = ValueExchange(group)

    def outgoing() -> Sequence[T]:
        reducing.check_op(op)
        return exchange.check_one_per_rank(values)

    result: T = reducing.fold(
        exchange.all_to_all(f"reduce_scatter({reducing.op_name(op)})", outgoing), op
    )
    return result


def broadcast(value: Any = None, src: int = 0, *, group: Any = None) -> Any:
    """Return rank `src`'s value on every rank."""
    return ValueExchange(group).broadcast(value, src)


def all_gather(value: T, *, group: Any = None) -> list[T]:
    """Return every rank's value, in rank order."""
    return ValueExchange(group).all_gather("all_gather", value)


def gather(value: T, dst: int = 0, *, group: Any = None) -> list[T] | None:
    """Return every rank's value on rank `dst`, and None on the others."""
    return ValueExchange(group).gather("gather", value, dst)


def scatter(values: Sequence[T] | None = None, src: int = 0, *, group: Any = None) -> T:
    """Return, on rank i, rank `src`'s `values[i]`."""
    exchange = ValueExchange(group)

    def outgoing() -> Sequence[Any]:
        return (
            exchange.check_one_per_rank(values)
            if exchange.check_rank(src) == exchange.rank
            else [NO_VALUE] * exchange.size
        )

    result: T = exchange.all_to_all(f"scatter(from rank {src})", outgoing)[src]
    return result


def all_to_all(values: Sequence[T], *, group: Any = None) -> list[T]:
    """Send `values[i]` to rank i, and return what each rank sent here."""
    exchange = ValueExchange(group)
    return exchange.all_to_all("all_to_all", lambda: exchange.check_one_per_rank(values))


def barrier(*, group: Any = None) -> None:
    """Wait for every rank."""
    ValueExchange(group).agree("barrier", lambda: None)


def send(value: Any, dst: int, *, group: Any = None) -> None:
    """Send a value to the rank that calls `recv`."""
    ValueExchange(group).send(value, dst)


def recv(src: int, *, group: Any = None) -> Any:
    """Return the next value that rank `src` sends here."""
    return ValueExchange(group).recv(src)
