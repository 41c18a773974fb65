"""Tells the tracker of each optimizer's step, and of each `torch.save` and `torch.load`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from kubecollective_worker.backends import cuda
from kubecollective_worker.rank.training.tracker import OwnCount, Tracker


def install(tracker: Tracker) -> None:
    if not tracker.on:
        return
    # An optimizer may call another's `step`, or its base class's. Only the innermost counts.
    state = threading.local()

    # A step under `torch.compile` is not counted: that would break its graph, or fail it.
    def before(*_: object) -> None:
        if not torch.compiler.is_compiling():
            state.stepping = True

    def after(optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and vars(state).pop("stepping", False):
            tracker.optimizer_step(optimizer, _own_count)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
    tracker.profiler.share_with_script()
    _call_after("_save", tracker.checkpoint_saved)
    _call_after("_load", tracker.checkpoint_loaded)


def _call_after(name: str, callback: Callable[[], None]) -> None:
    """Wrap the function that works for `torch.save` or `torch.load`, which stay as they are."""
    if (work := getattr(torch.serialization, name, None)) is None:
        return

    @functools.wraps(work)
    def work_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = work(*args, **kwargs)
        callback()
        return result

    setattr(torch.serialization, name, work_and_tell)


def _own_count(optimizer: Any) -> OwnCount:
    """Adam and its kin count their steps, and a checkpoint keeps that count."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    count: Any = next((state["step"] for state in states if "step" in state), 0)
    if type(count) is torch.Tensor and count.numel() == 1:
        if count.is_cuda:
            read = cuda.read_later(count)
            return lambda: None if (value := read()) is None else _whole(value)
        count = count.item() if count.is_cpu else 0
    return lambda: _whole(count)


def _whole(count: object) -> int:
    return int(count) if isinstance(count, int | float) and 0 <= count < 2**53 else 0
