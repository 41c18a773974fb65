"""Reduces nested values across ranks, leaf by leaf.

Arrays that the backend can reduce are concatenated by dtype and reduced by it. Other leaves are
gathered and folded in rank order by Python's own operators, so integers stay exact and a `Counter`
adds up.
"""

import collections
import copy
import functools
import hashlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker.ray_backend.agreement import Disagreement

from . import arrays
from .exchange import ValueExchange

Op = str | Callable[[Any, Any], Any]


def _elementwise(name: str, plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def combine(left: Any, right: Any) -> Any:
        if isinstance(left, torch.Tensor):
            return getattr(torch, name)(left, right)
        if hasattr(left, "__array_ufunc__"):
            return getattr(sys.modules["numpy"], name)(left, right)
        return plain(left, right)

    return combine


_OPS: dict[str, tuple[Any, Callable[[Any, Any], Any]]] = {
    "sum": (dist.ReduceOp.SUM, operator.add),
    "mean": (dist.ReduceOp.SUM, operator.add),
    "product": (dist.ReduceOp.PRODUCT, operator.mul),
    "min": (dist.ReduceOp.MIN, _elementwise("minimum", min)),
    "max": (dist.ReduceOp.MAX, _elementwise("maximum", max)),
    "and": (None, operator.and_),  # NCCL has no bitwise ops
    "or": (None, operator.or_),
    "xor": (None, operator.xor),
}
_NATIVE_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64}
_NATIVE_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def op_name(op: Op) -> str:
    return "a function" if callable(op) else str(op)


def check_op(op: Op) -> None:
    if not callable(op) and not (isinstance(op, str) and op in _OPS):
        raise ValueError(f"Unknown op {op!r}: use {', '.join(_OPS)}, or a function of two values.")


def reduce(exchange: ValueExchange, value: Any, op: Op, root: int | None) -> Any:
    """Reduce `value` to `root`, or to all ranks if that is None."""
    call = f"{'all_reduce' if root is None else 'reduce'}({op_name(op)})"

    def collect(mine: Any) -> list[Any] | None:
        return (
            exchange.all_gather(call, mine) if root is None else exchange.gather(call, mine, root)
        )

    if callable(op):
        values = collect(value)
        return values and fold(values, op)

    def prepare() -> list[str]:
        check_op(op)
        exchange.check_rank(root or 0)
        return describe_leaves(value)

    whole_call = call if root is None else f"{call}(to rank {root})"
    lines, digests = exchange.agree(whole_call, prepare, _digest)
    if len(set(digests)) > 1:
        _check_same_structure(exchange.all_gather(call, lines))

    leaves = [leaf for _, leaf in _walk(value)]
    tensors = {
        i: arrays.to_tensor(leaf) for i, leaf in enumerate(leaves) if _backend_can_reduce(leaf, op)
    }
    results = _reduce_tensors(exchange, tensors, op, root)
    others = [i for i in range(len(leaves)) if i not in tensors]
    gathered = collect([leaves[i] for i in others]) if others else None
    if root not in (None, exchange.rank):
        return None
    for i, tensor in results.items():
        tensor = tensor / exchange.size if op == "mean" else tensor
        results[i] = arrays.from_tensor(tensor, arrays.library_of(leaves[i]) or "torch")
    for i, column in zip(others, zip(*gathered or [], strict=True), strict=True):
        results[i] = _fold_leaves(column, op)
    return _rebuild(value, (results[i] for i in range(len(leaves))))


def fold(values: Sequence[Any], op: Op) -> Any:
    """Reduce the ranks' gathered values locally."""
    if callable(op):
        return functools.reduce(op, values)
    _check_same_structure([describe_leaves(value) for value in values])
    columns = zip(*([leaf for _, leaf in _walk(value)] for value in values), strict=True)
    return _rebuild(values[0], (_fold_leaves(column, op) for column in columns))


def describe_leaves(value: Any) -> list[str]:
    """A line for each leaf, with the path, shape and dtype that must match on every rank."""
    return [f"{_describe(leaf)} at value{path}" for path, leaf in _walk(value)]


def _describe(leaf: Any) -> str:
    if arrays.library_of(leaf) or (hasattr(leaf, "dtype") and getattr(leaf, "ndim", 0) > 0):
        kind = "an array" if arrays.library_of(leaf) else f"a {type(leaf).__name__}"
        return f"{kind} of {list(leaf.shape)} x {str(leaf.dtype).removeprefix('torch.')}"
    return "None" if leaf is None else "a plain value"


def _check_same_structure(descriptions: Sequence[list[str]]) -> None:
    for rank, lines in enumerate(descriptions):
        for first, other in itertools.zip_longest(descriptions[0], lines, fillvalue="nothing more"):
            if first != other:
                raise Disagreement(
                    f"Ranks disagree on what to reduce: rank 0 has {first}, but rank {rank} has "
                    f"{other}. Give the same structure, or a function as `op`."
                )


def _digest(lines: list[str]) -> int:
    return int.from_bytes(hashlib.sha256(repr(lines).encode()).digest()[:7], "little")


def _backend_can_reduce(leaf: Any, op: str) -> bool:
    if _OPS[op][0] is None or not arrays.library_of(leaf):
        return False
    dtype = getattr(torch, str(leaf.dtype).removeprefix("torch."))
    return dtype in _NATIVE_DTYPES and (dtype.is_floating_point or op != "mean")


def _reduce_tensors(
    exchange: ValueExchange, tensors: dict[int, torch.Tensor], op: str, root: int | None
) -> dict[int, Any]:
    results: dict[int, Any] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        same_dtype = {i: tensor for i, tensor in tensors.items() if tensor.dtype == dtype}
        joined = torch.cat(
            [tensor.reshape(-1).to(exchange.device) for tensor in same_dtype.values()]
        )
        options = dist.AllreduceOptions() if root is None else dist.ReduceOptions()
        options.reduceOp, options.asyncOp = _OPS[op][0], False
        if root is not None:
            options.rootRank = root
        method = exchange.group.allreduce if root is None else exchange.group.reduce
        if work := method([joined], options):
            work.wait()
        parts = joined.split([tensor.numel() for tensor in same_dtype.values()])
        results |= {
            i: part.view(same_dtype[i].shape) for i, part in zip(same_dtype, parts, strict=True)
        }
    return results


def _fold_leaves(leaves: Sequence[Any], op: str) -> Any:
    if leaves[0] is None:
        return None  # as for a parameter without a gradient
    if op != "mean":
        return functools.reduce(_OPS[op][1], leaves)
    # Convert integer arrays to floats first, since their sum could overflow.
    floats = [leaf * 1.0 if hasattr(leaf, "dtype") else leaf for leaf in leaves]
    return functools.reduce(operator.add, floats) / len(leaves)


def _keys(value: Any) -> Sequence[Any] | None:
    """A container's keys, in an order that does not depend on how a rank built it."""
    if type(value) in _DICTS:
        return sorted(value, key=repr)
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return range(len(value))
    return None


def _walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if (keys := _keys(value)) is None:
        yield path, value
    for key in keys or ():
        yield from _walk(value[key], f"{path}[{key!r}]")


def _rebuild(template: Any, leaves: Iterator[Any]) -> Any:
    """A value with the structure of `template` and the given leaves."""
    if (keys := _keys(template)) is None:
        return next(leaves)
    children = [_rebuild(template[key], leaves) for key in keys]
    if isinstance(template, dict):
        rebuilt = copy.copy(template)
        rebuilt.update(zip(keys, children, strict=True))
        return rebuilt
    return getattr(template, "_make", type(template))(children)
