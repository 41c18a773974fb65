"""Pickles that load on a laptop with only cloudpickle and in a pod with only Ray's copy of it.

A process uses one of the two for everything. That is what makes an instance of a notebook's class
come back from a rank as an instance of that same class.

A function that its reader cannot import is pickled as bytecode, or as source if the reader has
another version of Python.
"""

from __future__ import annotations

import importlib
import io
import marshal
import operator
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, UnionType
from typing import Any, ForwardRef

from kubecollective_worker.contracts.calls import PYTHON
from kubecollective_worker.pickling import function_source, generated_methods, released_names
from kubecollective_worker.pickling.ray_references import References

try:
    import cloudpickle
except ImportError:
    cloudpickle = None
if cloudpickle is None or int(cloudpickle.__version__.partition(".")[0]) < 3:
    # An image may hold an old one, for some other library. It cannot read the pickles of today's.
    cloudpickle = importlib.import_module("ray.cloudpickle")

_PACKAGES = ("cloudpickle", "ray.cloudpickle")


class NoSource(pickle.PicklingError):
    """A function has to be pickled as source, and has only bytecode."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    watch: Callable[[Any, bool], None] | None = None
    to_cpu = False
    references: References | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and (
            reference := released_names.released_reference(value)
        ):
            return reference.__reduce__()
        ray, torch = sys.modules.get("ray"), sys.modules.get("torch")
        if ray and isinstance(value, (ray.ObjectRef, ray.actor.ActorHandle)):
            if self.references is not None:
                return self.references.reduce(value)
            # Only Ray's pickler records who owns these. It pins them until this process ends.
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


class _SourcePickler(_Pickler):
    """Pickles for a reader with another version of Python, which could not run our bytecode."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            if not (source := function_source.find(value)):
                raise NoSource(
                    f"the source of {getattr(value, 'co_qualname', value.co_name)} "
                    f"({value.co_filename}, line {value.co_firstlineno}) cannot be found, or has "
                    "changed since that function was defined"
                )
            return function_source.load, tuple(source)
        if type(value) is ForwardRef:  # An annotation in quotes holds its own bytecode.
            return ForwardRef, (value.__forward_arg__,)
        if type(value) is UnionType and sys.version_info >= (3, 14):
            # This version would subscript the class itself, which earlier ones do not allow.
            return operator.getitem, (released_names.Reference("typing:Union"), value.__args__)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            return generated_methods.without_generated(value, reduced)
        return reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):  # how a `Reference` is pickled
            return released_names.resolve_name
        if (path := f"{module}:{name}") in released_names.MOVED:
            return released_names.resolve_name(path)
        if module == "pathlib._local":  # Where Python 3.13 alone has the classes of paths.
            module = "pathlib"
        if (module, name) == ("annotationlib", "ForwardRef"):  # Its module from Python 3.14 on.
            return ForwardRef
        for package in _PACKAGES:
            if module == package or module.startswith(f"{package}."):
                module = cloudpickle.__name__ + module[len(package) :]
                break
        return super().find_class(module, name)


def dumps(
    value: Any,
    *,
    watch: Callable[[Any, bool], None] | None = None,
    to_cpu: bool = False,
    as_source: bool = False,
    references: References | None = None,
) -> bytes:
    """Pickle a value.

    `watch` is shown each function, class, module and instance, and whether its definition is in
    the pickle. `to_cpu` copies tensors off their device, for a reader that may have none.
    `references` takes Ray's object references and actor handles, which are otherwise never freed.
    `as_source` is for a reader with another version of Python, and may raise `NoSource`.
    """
    buffer = io.BytesIO()
    pickler = (_SourcePickler if as_source else _Pickler)(buffer, protocol=5)
    pickler.watch, pickler.to_cpu, pickler.references = watch, to_cpu, references
    pickler.dump(value)
    return buffer.getvalue()


def dumps_result(value: Any, caller_python: str) -> bytes:
    """Pickle what a rank returns or raises, for a caller with this version of Python."""
    try:
        return dumps(value, to_cpu=True, as_source=caller_python != PYTHON)
    except NoSource as error:
        raise NoSource(
            f"the call ran, but its result holds a function, which can go from the group's Python "
            f"{PYTHON} to the client's {caller_python} only as source, and {error}. Return plain "
            f"values, or use Python {PYTHON}"
        ) from None


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
