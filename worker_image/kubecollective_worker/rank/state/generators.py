"""Gives random generators the `state_dict` and `load_state_dict` that a `State` needs."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Accessors:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def _numpy_state() -> Any:
    return sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None


def _set_numpy_state(state: Any) -> None:
    if state:
        importlib.import_module("numpy.random").set_state(state)


def _cuda_state() -> bytes | None:
    return bytes(torch.cuda.get_rng_state().tolist()) if torch.cuda.is_initialized() else None


def _set_cuda_state(state: bytes | None) -> None:
    if state and torch.cuda.is_available():
        torch.cuda.set_rng_state(_tensor(state))


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


#: No keyword can have one of these names. Each is an object by itself, with no tensor, because the
#: ranks may have one of them in common and not another.
GLOBAL_GENERATORS = {
    "random-python": Accessors(random.getstate, random.setstate),
    "random-numpy": Accessors(_numpy_state, _set_numpy_state),
    "random-torch": Accessors(
        lambda: bytes(torch.get_rng_state().tolist()),
        lambda state: torch.set_rng_state(_tensor(state)),
    ),
    "random-cuda": Accessors(_cuda_state, _set_cuda_state),
}
