"""Keeps a model that holds half an update from running, and knows the version of a whole one.

Each module's `forward` is shadowed. A hook would not do: a direct call of `forward` skips hooks,
and code that is already compiled does not notice a new one.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from kubecollective_worker.rank.weights.tensors import unwrapped

_versions: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()


class _Refusal:
    """Stands in for one module's `forward`."""

    def __init__(self, version: int, shadowed: Any) -> None:
        self.version = version
        #: The `forward` that the instance itself had, if any.
        self.shadowed: Any = shadowed.shadowed if isinstance(shadowed, _Refusal) else shadowed

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"this model holds only a part of version {self.version} of its weights. It runs again "
            "when a call of kc.receive_weights has returned"
        )


def weights_version(model: torch.nn.Module) -> int | None:
    """The version that `receive_weights` last put into this model.

    It is None before the first update, and while the model holds only a part of one.
    """
    return _versions.get(unwrapped(model))


@contextlib.contextmanager
def changing(model: torch.nn.Module, version: int) -> Iterator[None]:
    """The model refuses to run from here on, until a block like this ends without an error."""
    _versions.pop(unwrapped(model), None)
    modules = [vars(module) for module in model.modules()]
    for attributes in modules:
        attributes["forward"] = _Refusal(version, attributes.get("forward"))
    yield
    for attributes in modules:
        if (shadowed := attributes["forward"].shadowed) is None:
            del attributes["forward"]
        else:
            attributes["forward"] = shadowed
    _versions[unwrapped(model)] = version
