"""Pickles that load on a laptop with only cloudpickle and in a pod with only Ray's copy of it.

A process uses one of the two for everything. That is what makes an instance of a notebook's class
come back from a rank as an instance of that same class.
"""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from kubecollective_worker.pickling import released_names

try:
    import cloudpickle
except ImportError:
    cloudpickle = None
if cloudpickle is None or int(cloudpickle.__version__.partition(".")[0]) < 3:
    # An image may hold an old one, for some other library. It cannot read the pickles of today's.
    cloudpickle = importlib.import_module("ray.cloudpickle")

_PACKAGES = ("cloudpickle", "ray.cloudpickle")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    watch: Callable[[Any, bool], None] | None = None
    to_cpu = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and (
            reference := released_names.released_reference(value)
        ):
            return reference.__reduce__()
        ray, torch = sys.modules.get("ray"), sys.modules.get("torch")
        if ray and isinstance(value, (ray.ObjectRef, ray.actor.ActorHandle)):
            # Only Ray's pickler records who owns these.
            return pickle.loads, (ray.cloudpickle.dumps(value),)
        on_device = (
            torch and isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)
        )
        if on_device and self.to_cpu:
            return value.detach().cpu().__reduce_ex__(5)
        reduced = super().reducer_override(value)
        if self.watch:
            self.watch(value, reduced is not NotImplemented)
        return reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):  # how a `Reference` is pickled
            return released_names.resolve_name
        if (path := f"{module}:{name}") in released_names.MOVED:
            return released_names.resolve_name(path)
        for package in _PACKAGES:
            if module == package or module.startswith(f"{package}."):
                module = cloudpickle.__name__ + module[len(package) :]
                break
        return super().find_class(module, name)


def dumps(
    value: Any, *, watch: Callable[[Any, bool], None] | None = None, to_cpu: bool = False
) -> bytes:
    """Pickle a value.

    `watch` is shown each function, class, module and instance, and whether its definition is in
    the pickle. `to_cpu` copies tensors off their device, for a reader that may have none.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol=5)
    pickler.watch, pickler.to_cpu = watch, to_cpu
    pickler.dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
