"""Gives random generators the `state_dict` and `load_state_dict` that a `State` needs."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


class GlobalGenerators:
    """Those of Python, NumPy and torch, on the CPU and on this rank's GPU."""

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if "numpy.random" in sys.modules:
            state["numpy"] = sys.modules["numpy.random"].get_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "numpy" in state:
            import numpy.random

            numpy.random.set_state(state["numpy"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


class OneGenerator:
    def __init__(self, generator: torch.Generator) -> None:
        self.state_dict, self.load_state_dict = generator.get_state, generator.set_state
