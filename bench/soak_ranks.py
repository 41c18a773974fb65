"""What each rank does in the soak: checked all-reduces, into which it may inject a fault.

A rank writes what it saw to a file in its pod, at once. A return value or a printed line would be
lost when the call fails or the process is killed.
"""

from __future__ import annotations

import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubecollective_worker.host import rundir

STEPS = 20
SIZE = 256
#: The line with which a rank records that it injects its fault. Any other line is a wrong sum.
INJECTED = "injected"
_SIGNALS = {
    "kill": signal.SIGKILL,
    "kill two": signal.SIGKILL,
    "crash": signal.SIGSEGV,
    "stop": signal.SIGSTOP,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    #: The ranks that inject it. For "delete pod", the first one's pod is deleted.
    ranks: tuple[int, ...] = (0,)
    #: It is injected before the all-reduce with this number.
    step: int = 0


def all_reduces(ctx: Any, salt: int, fault: Fault | None) -> int:
    """Make and check the all-reduces, and return `salt`.

    The values depend on the salt and the step, so a collective that pairs with one of another
    call or step gives a wrong sum.
    """
    import torch

    for step in range(STEPS):
        size = SIZE
        if fault and ctx.rank in fault.ranks and step == fault.step:
            _record(ctx, INJECTED)
            if fault.kind == "wrong size":
                size = 8
            elif fault.kind == "skip":
                time.sleep(600)
            elif fault.kind == "raise":
                raise ValueError("injected")
            else:
                signal.raise_signal(_SIGNALS[fault.kind])
        values = torch.full((size,), (salt + step) * (ctx.rank + 1), device=ctx.device)
        torch.distributed.all_reduce(values)
        expected = (salt + step) * sum(range(1, ctx.world_size + 1))
        # With unequal sizes too: such an all-reduce may raise, but must not return wrong values.
        if wrong := [value for value in values.tolist() if value != expected]:
            _record(ctx, f"rank {ctx.rank} got {wrong[0]} for {expected} in step {step}")
    return salt


def take_records(ctx: Any) -> list[str] | None:
    """Return this rank's lines and empty its file. Returns None if the pod has no such file yet."""
    file = _file(ctx)
    lines = file.read_text().splitlines() if file.exists() else None
    file.write_text("")
    return lines


def _record(ctx: Any, line: str) -> None:
    with _file(ctx).open("a") as file:
        file.write(f"{line}\n")


def _file(ctx: Any) -> Path:
    return rundir.path() / f"soak-{ctx.rank}"
