"""Turns each of torch's calls into a header and a step over raw memory.

Each function checks its arguments and stages its tensors, and raises ValueError if it cannot. It
talks to no other rank: that is left to the step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .agreement import describe, header
from .collectives import Collectives, cut
from .layout import Layout
from .reduction import Reduction, reduction
from .staging import Stage

Step = Callable[[Collectives], None]
Tensors = Sequence[torch.Tensor]
_NOTHING = memoryview(bytearray())


def barrier(layout: Layout, stage: Stage) -> Step:
    return lambda group: group.barrier(header("barrier"))


def reduce(layout: Layout, stage: Stage, tensor: Any, op: Any, root: int | None) -> Step:
    """With no `root`, an all-reduce."""
    if tensor.is_sparse and root is None:
        return _all_reduce_sparse(tensor, op)
    call, how = _reduce_header(op, tensor.dtype, tensor.numel(), root)
    wanted = root is None or _checked(layout, root) == layout.rank
    data = stage.memory(tensor, True, wanted)
    return lambda group: group.reduce(call, data, wanted, how)


def all_reduce_many(layout: Layout, stage: Stage, tensors: Tensors, op: Any) -> Step:
    dtype, counts = _dtype(tensors), [tensor.numel() for tensor in tensors]
    how = reduction(op, dtype)
    call = header(f"all_reduce_coalesced({how.name}, {counts} x {dtype})")
    parts = [stage.memory(tensor) for tensor in tensors]

    def step(group: Collectives) -> None:
        joined = memoryview(bytearray().join(parts))
        group.reduce(call, joined, True, how)
        for part, result in zip(parts, cut(joined, [len(part) for part in parts]), strict=True):
            part[:] = result

    return step


def broadcast(layout: Layout, stage: Stage, tensor: Any, root: int) -> Step:
    sending = _checked(layout, root) == layout.rank
    call = header(f"broadcast({describe(tensor.numel(), tensor.dtype)}, from rank {root})")
    data = stage.memory(tensor, read=sending, write=not sending)
    return lambda group: group.broadcast(call, data, root)


def all_gather(layout: Layout, stage: Stage, outputs: Any, tensor: Any) -> Step:
    """`outputs` is a tensor for each rank, or one for all. So it is in the functions below."""
    into, counts = _parts(layout, stage, outputs, tensor, write=True)
    call = header(f"all_gather({describe(counts, tensor.dtype)})")
    data = stage.memory(tensor, write=False)
    return lambda group: group.all_gather(call, data, into)


def reduce_scatter(layout: Layout, stage: Stage, output: Any, inputs: Any, op: Any) -> Step:
    how = reduction(op, output.dtype)
    parts, counts = _parts(layout, stage, inputs, output, write=False)
    call = header(f"reduce_scatter({how.name}, {describe(counts, output.dtype)})")
    into = stage.memory(output, read=False)
    return lambda group: group.reduce_scatter(call, parts, into, how)


def gather(layout: Layout, stage: Stage, outputs: Any, tensor: Any, root: int) -> Step:
    sends, receives = _only(layout, root, stage.memory(tensor, write=False)), _none(layout)
    if layout.rank == root:
        receives, _ = _parts(layout, stage, outputs, tensor, write=True)
    call = header(f"gather({tensor.dtype}, to rank {root})")
    return lambda group: group.all_to_all(call, sends, receives)


def scatter(layout: Layout, stage: Stage, output: Any, inputs: Any, root: int) -> Step:
    sends, receives = _none(layout), _only(layout, root, stage.memory(output, read=False))
    if layout.rank == root:
        sends, _ = _parts(layout, stage, inputs, output, write=False)
    call = header(f"scatter({output.dtype}, from rank {root})")
    return lambda group: group.all_to_all(call, sends, receives)


def all_to_all(layout: Layout, stage: Stage, outputs: Tensors, inputs: Tensors) -> Step:
    call = header(f"all_to_all({_dtype([*outputs, *inputs])})")
    sends = [stage.memory(tensor, write=False) for tensor in _one_each(layout, inputs)]
    receives = [stage.memory(tensor, read=False) for tensor in _one_each(layout, outputs)]
    return lambda group: group.all_to_all(call, sends, receives)


def all_to_all_single(
    layout: Layout, stage: Stage, output: Any, tensor: Any, out_rows: list[int], in_rows: list[int]
) -> Step:
    call = header(f"all_to_all({_dtype([output, tensor])})")
    if tensor.numel() and tensor.data_ptr() == output.data_ptr():
        tensor = tensor.clone()  # in place, a part could be overwritten before it is sent
    sends = cut(stage.memory(tensor, write=False), _split(layout, tensor, in_rows))
    receives = cut(stage.memory(output, read=False), _split(layout, output, out_rows))
    return lambda group: group.all_to_all(call, sends, receives)


def several(layout: Layout, stage: Stage, call: Callable[..., Step], *columns: Any) -> Step:
    """One `call` for each row of arguments, as a single collective."""
    steps = [call(layout, stage, *row) for row in zip(*columns, strict=True)]

    def step(group: Collectives) -> None:
        group.barrier(header(f"{len(steps)} of {call.__name__}, coalesced"))
        for each in steps:
            each(group)

    return step


@functools.lru_cache(maxsize=1024)
def _reduce_header(op: Any, dtype: Any, count: int, root: int | None) -> tuple[bytes, Reduction]:
    how = reduction(op, dtype)
    what = f"{how.name}, {describe(count, dtype)}"
    return header(f"all_reduce({what})" if root is None else f"reduce({what}, to rank {root})"), how


def _all_reduce_sparse(tensor: Any, op: Any) -> Step:
    if op.name != "SUM":
        raise ValueError(f"cannot use ReduceOp.{op.name} with a sparse tensor; use SUM")
    shape = f"{list(tensor.shape)} x {tensor.dtype}, {tensor.sparse_dim()} sparse dimensions"
    call = header(f"all_reduce(SUM, {shape})")
    mine = tensor.detach().coalesce().cpu()

    def gathered(group: Collectives, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        stage, whole = Stage(), rows.new_empty((sum(counts), *rows.shape[1:]))
        into = [stage.memory(part) for part in whole.split(counts)]
        group.all_gather(call, stage.memory(rows, write=False), into)
        return whole

    def step(group: Collectives) -> None:
        counts = group.share(call, len(mine.values()))
        indices, values = (
            gathered(group, mine.indices().t(), counts),
            gathered(group, mine.values(), counts),
        )
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return step


def _parts(
    layout: Layout, stage: Stage, tensors: Any, own: Any, write: bool
) -> tuple[list[memoryview], list[int]]:
    """The memory and the element count of each rank's part. This rank's must be like `own`."""
    if isinstance(tensors, torch.Tensor):
        _dtype([tensors, own])
        if tensors.numel() != own.numel() * layout.world_size:
            raise ValueError(
                f"a tensor of {tensors.numel()} elements does not hold "
                f"{layout.world_size} parts of {own.numel()}"
            )
        whole = stage.memory(tensors, not write, write)
        return cut(whole, [own.nbytes] * layout.world_size), [own.numel()] * layout.world_size
    _dtype([*_one_each(layout, tensors), own])
    counts = [tensor.numel() for tensor in tensors]
    if counts[layout.rank] != own.numel():
        raise ValueError(
            f"its tensor has {own.numel()} elements, but its place in the list has "
            f"{counts[layout.rank]}"
        )
    return [stage.memory(tensor, not write, write) for tensor in tensors], counts


def _split(layout: Layout, tensor: Any, rows: list[int]) -> list[int]:
    """The bytes for each rank, when the first dimension is split into `rows`, or evenly."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // layout.world_size] * layout.world_size
    if len(rows) != layout.world_size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"cannot split {total} rows among {layout.world_size} ranks as {rows}")
    return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in rows]


def _one_each(layout: Layout, tensors: Tensors) -> Tensors:
    if len(tensors) != layout.world_size:
        raise ValueError(f"needs a list of {layout.world_size} tensors, not {len(tensors)}")
    return tensors


def _dtype(tensors: Tensors) -> Any:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(f"needs tensors of one dtype, not {sorted(map(str, dtypes))}")
    return dtypes.pop()


def _checked(layout: Layout, root: int) -> int:
    if not 0 <= root < layout.world_size:
        raise ValueError(f"invalid root rank {root}; it must be from 0 to {layout.world_size - 1}")
    return root


def _none(layout: Layout) -> list[memoryview]:
    return [_NOTHING] * layout.world_size


def _only(layout: Layout, rank: int, memory: memoryview) -> list[memoryview]:
    buffers = _none(layout)
    buffers[_checked(layout, rank)] = memory
    return buffers
