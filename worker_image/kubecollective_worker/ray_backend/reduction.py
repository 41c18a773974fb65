"""Reduce ops, applied to raw memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_ARITHMETIC = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)


class Reduction(NamedTuple):
    """A reduce op for one dtype."""

    name: str
    dtype: torch.dtype
    combine: Callable[..., Any]

    def view(self, memory: memoryview) -> torch.Tensor:
        """View `memory`, which must not be empty, as a tensor outside autograd."""
        return torch.frombuffer(memory, dtype=self.dtype)

    def fold(
        self,
        operands: Sequence[torch.Tensor],
        out: torch.Tensor,
        scratch: torch.Tensor | None = None,
    ) -> None:
        """Reduce `operands` into `out`, which may be one of the first two, or with `scratch`, any.

        The order is always left to right, so the result is reproducible bit for bit.
        """
        if len(operands) == 1:
            out.copy_(operands[0])
            return
        total = operands[0]
        for operand in operands[1:-1]:
            total = self.combine(total, operand, out=out if scratch is None else scratch)
        self.combine(total, operands[-1], out=out)

    def finish(self, memory: memoryview, world_size: int) -> None:
        """Turn the sum into a mean, if the op is AVG."""
        if self.name == "AVG" and memory:
            rounding = "trunc" if self.dtype in _INTEGERS else None
            self.view(memory).div_(world_size, rounding_mode=rounding)


@functools.cache
def reduction(op: Any, dtype: torch.dtype) -> Reduction:
    """The `Reduction` for a `ReduceOp.RedOpType`. Raises ValueError if `dtype` lacks that op."""
    if dtype in _INTEGERS:
        known = {**_ARITHMETIC, **_BITWISE}
        if dtype == torch.bool:
            del known["AVG"]
    elif dtype in _FLOATS:
        known = _ARITHMETIC
    elif dtype in _COMPLEX:
        known = {"SUM": torch.add, "AVG": torch.add}
    else:
        raise ValueError(f"cannot reduce {dtype}; convert it to a wider type")
    if op.name not in known:
        raise ValueError(f"cannot use ReduceOp.{op.name} with {dtype}; use {', '.join(known)}")
    return Reduction(op.name, dtype, known[op.name])
