"""Counts this rank's optimizer steps in its latest call.

A rank that did not have to wait for a failed one steps without it, and their weights then disagree.
"""

from __future__ import annotations

import functools

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from kubecollective_worker.contracts.calls import OptimizerSteps

_steps = OptimizerSteps()


@functools.cache
def install() -> None:
    """A step under `torch.compile` is not counted: that would break its graph."""

    def before(*_: object) -> None:
        global _steps
        if not torch.compiler.is_compiling():
            _steps = _steps._replace(begun=_steps.begun + 1)

    def after(*_: object) -> None:
        global _steps
        if not torch.compiler.is_compiling():
            _steps = _steps._replace(ended=_steps.ended + 1)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def begin_call(call_id: str) -> None:
    global _steps
    _steps = OptimizerSteps(call_id)


def in_call() -> OptimizerSteps:
    return _steps
