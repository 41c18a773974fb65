"""Prepares each torch collective as an `Operation` on raw memory.

Each function checks its arguments and stages its tensors, and raises ValueError if it cannot. It
does not communicate: that happens when the returned operation runs.
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .agreement import describe, header
from .collectives import Collectives, only_for
from .layout import Layout
from .pieces import split_buffer
from .reduction import Reduction, reduction
from .staging import TensorStaging, span

#: A prepared collective, ready to run.
Operation = Callable[[Collectives], None]
Tensors = Sequence[torch.Tensor]
_EMPTY = memoryview(bytearray())


def barrier(layout: Layout, staging: TensorStaging) -> Operation:
    return lambda group: group.barrier(header("barrier"))


def reduce(
    layout: Layout, staging: TensorStaging, tensor: Any, op: Any, root: int | None
) -> Operation:
    """A reduce to `root`, or an all-reduce if that is None."""
    if tensor.is_sparse and root is None:
        return _all_reduce_sparse(tensor, op)
    call, reducer = _reduce_header(op, tensor.dtype, tensor.numel(), root)
    wanted = root is None or _check_root(layout, root) == layout.rank
    data = staging.memory(tensor, True, wanted)
    return lambda group: group.reduce(call, data, root, reducer)


def all_reduce_coalesced(
    layout: Layout, staging: TensorStaging, tensors: Tensors, op: Any
) -> Operation:
    dtype, counts = _common_dtype(tensors), [tensor.numel() for tensor in tensors]
    reducer = reduction(op, dtype)
    call = header(f"all_reduce_coalesced({reducer.name}, {counts} x {dtype})")
    parts = [staging.memory(tensor) for tensor in tensors]

    def run(group: Collectives) -> None:
        joined = memoryview(bytearray().join(parts))
        group.reduce(call, joined, None, reducer)
        for part, result in zip(
            parts, split_buffer(joined, [len(part) for part in parts]), strict=True
        ):
            part[:] = result

    return run


def broadcast(layout: Layout, staging: TensorStaging, tensor: Any, root: int) -> Operation:
    sending = _check_root(layout, root) == layout.rank
    call = header(f"broadcast({describe(tensor.numel(), tensor.dtype)}, from rank {root})")
    data = staging.memory(tensor, read=sending, write=not sending)
    return lambda group: group.broadcast(call, data, root)


def all_gather(layout: Layout, staging: TensorStaging, outputs: Any, tensor: Any) -> Operation:
    """`outputs` is a list with a tensor for each rank, or one tensor that holds all the parts.

    The same holds for the per-rank argument of `reduce_scatter`, `gather` and `scatter`.
    """
    into, counts = _stage_parts(layout, staging, outputs, tensor, write=True)
    call = header(f"all_gather({describe(counts, tensor.dtype)})")
    data = staging.memory(tensor, write=False)
    return lambda group: group.all_gather(call, data, into)


def reduce_scatter(
    layout: Layout, staging: TensorStaging, output: Any, inputs: Any, op: Any
) -> Operation:
    reducer = reduction(op, output.dtype)
    parts, counts = _stage_parts(layout, staging, inputs, output, write=False)
    call = header(f"reduce_scatter({reducer.name}, {describe(counts, output.dtype)})")
    into = staging.memory(output, read=False)
    parts = _apart_from(layout, only_for(layout, layout.rank, into), parts)
    return lambda group: group.reduce_scatter(call, parts, into, reducer)


def gather(
    layout: Layout, staging: TensorStaging, outputs: Any, tensor: Any, root: int
) -> Operation:
    sends = only_for(layout, _check_root(layout, root), staging.memory(tensor, write=False))
    receives = [_EMPTY] * layout.world_size
    if layout.rank == root:
        receives, _ = _stage_parts(layout, staging, outputs, tensor, write=True)
    call = header(f"gather({tensor.dtype}, to rank {root})")
    return _all_to_all(layout, call, sends, receives)


def scatter(
    layout: Layout, staging: TensorStaging, output: Any, inputs: Any, root: int
) -> Operation:
    sends = [_EMPTY] * layout.world_size
    receives = only_for(layout, _check_root(layout, root), staging.memory(output, read=False))
    if layout.rank == root:
        sends, _ = _stage_parts(layout, staging, inputs, output, write=False)
    call = header(f"scatter({output.dtype}, from rank {root})")
    return _all_to_all(layout, call, sends, receives)


def all_to_all(
    layout: Layout, staging: TensorStaging, outputs: Tensors, inputs: Tensors
) -> Operation:
    call = header(f"all_to_all({_common_dtype([*outputs, *inputs])})")
    sends = [staging.memory(tensor, write=False) for tensor in _check_one_per_rank(layout, inputs)]
    receives = [
        staging.memory(tensor, read=False) for tensor in _check_one_per_rank(layout, outputs)
    ]
    return _all_to_all(layout, call, sends, receives)


def all_to_all_single(
    layout: Layout,
    staging: TensorStaging,
    output: Any,
    tensor: Any,
    out_rows: list[int],
    in_rows: list[int],
) -> Operation:
    call = header(f"all_to_all({_common_dtype([output, tensor])})")
    source, target = staging.memory(tensor, write=False), staging.memory(output, read=False)
    sends = split_buffer(source, _split_bytes(layout, tensor, in_rows))
    receives = split_buffer(target, _split_bytes(layout, output, out_rows))
    return _all_to_all(layout, call, sends, receives)


def coalesced(
    layout: Layout, staging: TensorStaging, call: Callable[..., Operation], *argument_lists: Any
) -> Operation:
    """Prepare `call` once for each item of the zipped argument lists, as a single collective."""
    operations = [call(layout, staging, *row) for row in zip(*argument_lists, strict=True)]

    def run(group: Collectives) -> None:
        group.barrier(header(f"{len(operations)} of {call.__name__}, coalesced"))
        for each in operations:
            each(group)

    return run


@functools.lru_cache(maxsize=1024)
def _reduce_header(op: Any, dtype: Any, count: int, root: int | None) -> tuple[bytes, Reduction]:
    reducer = reduction(op, dtype)
    what = f"{reducer.name}, {describe(count, dtype)}"
    return header(
        f"all_reduce({what})" if root is None else f"reduce({what}, to rank {root})"
    ), reducer


def _all_reduce_sparse(tensor: Any, op: Any) -> Operation:
    if op.name != "SUM":
        raise ValueError(f"cannot use ReduceOp.{op.name} with a sparse tensor; use SUM")
    shape = f"{list(tensor.shape)} x {tensor.dtype}, {tensor.sparse_dim()} sparse dimensions"
    call = header(f"all_reduce(SUM, {shape})")
    mine = tensor.detach().coalesce().cpu()

    def gathered(group: Collectives, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        staging, whole = TensorStaging(), rows.new_empty((sum(counts), *rows.shape[1:]))
        into = [staging.memory(part) for part in whole.split(counts)]
        group.all_gather(call, staging.memory(rows, write=False), into)
        return whole

    def run(group: Collectives) -> None:
        counts = group.all_gather_object(call, len(mine.values()))
        indices, values = (
            gathered(group, mine.indices().t(), counts),
            gathered(group, mine.values(), counts),
        )
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return run


def _stage_parts(
    layout: Layout, staging: TensorStaging, tensors: Any, own: Any, write: bool
) -> tuple[list[memoryview], list[int]]:
    """The memory and element count of each rank's part. This rank's part must match `own`."""
    if isinstance(tensors, torch.Tensor):
        _common_dtype([tensors, own])
        if tensors.numel() != own.numel() * layout.world_size:
            raise ValueError(
                f"a tensor of {tensors.numel()} elements does not hold "
                f"{layout.world_size} parts of {own.numel()}"
            )
        whole = staging.memory(tensors, not write, write)
        return split_buffer(whole, [own.nbytes] * layout.world_size), [
            own.numel()
        ] * layout.world_size
    _common_dtype([*_check_one_per_rank(layout, tensors), own])
    counts = [tensor.numel() for tensor in tensors]
    if counts[layout.rank] != own.numel():
        raise ValueError(
            f"its tensor has {own.numel()} elements, but its place in the list has "
            f"{counts[layout.rank]}"
        )
    return [staging.memory(tensor, not write, write) for tensor in tensors], counts


def _split_bytes(layout: Layout, tensor: Any, rows: list[int]) -> list[int]:
    """The bytes for each rank, when the first dimension is split into `rows`, or evenly."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // layout.world_size] * layout.world_size
    if len(rows) != layout.world_size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"cannot split {total} rows among {layout.world_size} ranks as {rows}")
    return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in rows]


def _check_one_per_rank(layout: Layout, tensors: Tensors) -> Tensors:
    if len(tensors) != layout.world_size:
        raise ValueError(f"needs a list of {layout.world_size} tensors, not {len(tensors)}")
    return tensors


def _common_dtype(tensors: Tensors) -> Any:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(f"needs tensors of one dtype, not {sorted(map(str, dtypes))}")
    return dtypes.pop()


def _check_root(layout: Layout, root: int) -> int:
    if not 0 <= root < layout.world_size:
        raise ValueError(f"invalid root rank {root}; it must be from 0 to {layout.world_size - 1}")
    return root


def _all_to_all(
    layout: Layout, call: bytes, sends: Sequence[memoryview], receives: Sequence[memoryview]
) -> Operation:
    sends = _apart_from(layout, receives, sends)
    return lambda group: group.all_to_all(call, sends, receives)


def _apart_from(
    layout: Layout, outputs: Sequence[memoryview], inputs: Sequence[memoryview]
) -> list[memoryview]:
    """Each rank's input, as a copy if an output overlaps it and could change it before it is sent.

    This rank's own input needs no copy if it is exactly its own output.
    """
    written = sorted(span(each) for each in outputs if each)

    def is_safe(rank: int, memory: memoryview) -> bool:
        start, stop = span(memory)
        if rank == layout.rank and (start, stop) == span(outputs[rank]):
            return True
        before = bisect.bisect_left(written, (stop,))
        return not before or written[before - 1][1] <= start

    return [
        each if is_safe(rank, each) else memoryview(bytearray(each))
        for rank, each in enumerate(inputs)
    ]
