"""Sends a script's or a notebook's class to another version of Python.

The standard library generates parts of a dataclass, a named tuple, an enum and a protocol. Those
differ between versions, and most have no source. So they are left out of the pickle, and the
reader's library generates its own.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import sys
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any

#: The options of `dataclass` and of `field` that all supported versions of Python have.
_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
#: For each kind of field, an annotation that gives it. The real one may be a string, which the
#: reader could not look up.
_FIELD_KINDS = {
    "_FIELD": object,
    "_FIELD_INITVAR": dataclasses.InitVar,
    "_FIELD_CLASSVAR": typing.ClassVar,
}
#: Attributes that only their own version of Python understands.
_OF_ONE_VERSION = frozenset(
    {
        "__annotate__",
        "__annotate_func__",
        "__annotations_cache__",
        "__classdictcell__",
        "__dataclass_fields__",
        "__dataclass_params__",
        "__firstlineno__",
        "__non_callable_proto_members__",
        "__protocol_attrs__",
        "__static_attributes__",
    }
)
#: What a dataclass may take from its base, as in `__hash__ = object.__hash__`.
_BORROWED = frozenset({"__eq__", "__hash__", "__repr__"})

#: A function of this module that adds the generated attributes to a class, and its other arguments.
_Generator = tuple[Callable[..., None], tuple[Any, ...]]


def without_generated(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rewrite what cloudpickle has reduced a class to."""
    make, arguments, (attributes, slots), _, _, set_state = reduced
    attributes = {name: value for name, value in attributes.items() if name not in _OF_ONE_VERSION}
    if annotations := _lazy_annotations(cls):
        attributes["__annotations__"] = annotations
    if getattr(attributes.get("__subclasshook__"), "__module__", None) == "typing":
        del attributes["__subclasshook__"]  # Each subclass of `Protocol` is given one.
    if vars(cls).get("_is_protocol"):
        return make, arguments, (set_state, (attributes, slots)), None, None, restore_protocol
    if issubclass(cls, enum.Enum):  # Its constructor sets the names of the form `_name_`.
        own = {name: value for name, value in attributes.items() if not _is_enums_own(name)}
        return make, arguments, (own, slots), None, None, set_state
    if "__dataclass_fields__" in vars(cls):
        generate, options = _dataclass_generator(cls)
        # cloudpickle leaves out what equals the base's, and the generator would replace these.
        attributes |= {name: vars(cls)[name] for name in vars(cls).keys() & _BORROWED}
    elif cls.__bases__ == (tuple,) and {"_fields", "_field_defaults"} <= vars(cls).keys():
        generate, options = _named_tuple_generator(cls)
        attributes.pop("__orig_bases__", None)
        arguments = (*arguments[:2], cls.__bases__, *arguments[3:])
    else:
        return make, arguments, (attributes, slots), None, None, set_state
    sample = type(cls.__name__, (), {})
    generate(sample, *options)
    own = {name: value for name, value in attributes.items() if not _has_same(sample, name, value)}
    return make, arguments, (generate, options, set_state, (own, slots)), None, None, restore


def restore(cls: type, state: tuple[Any, ...]) -> None:
    """Pickles name this and the next three functions, so they must not move."""
    generate, options, set_state, own = state
    # A class that comes back to where it was defined, or arrives again, has them already.
    if vars(cls).keys().isdisjoint({"__dataclass_fields__", "_fields"}):
        generate(cls, *options)
    set_state(cls, own)


def restore_protocol(cls: type, state: tuple[Any, ...]) -> None:
    set_state, own = state
    set_state(cls, own)
    # From Python 3.12 on, these two list the members, and the class had none when it was made.
    type(cls).__init__(cls, cls.__name__, cls.__bases__, {})
    if vars(cls).get("_is_runtime_protocol"):
        typing.runtime_checkable(cls)


def add_dataclass_methods(
    cls: type, options: dict[str, bool], fields: list[tuple[Any, ...]], has_post_init: bool
) -> None:
    """Leave only what is generated. The class's own attributes are set afterwards."""
    cls.__annotations__ = {name: kind for name, kind, _, _ in fields}
    for name, _, _, field_options in fields:
        setattr(cls, name, dataclasses.field(**field_options))
    if has_post_init:
        setattr(cls, "__post_init__", None)  # noqa: B010
    dataclasses.dataclass(cls, match_args=False, **options)
    for name, _, annotation, _ in fields:
        vars(cls)["__dataclass_fields__"][name].type = annotation
    for name in vars(cls).keys() & {"__post_init__", *cls.__annotations__}:
        delattr(cls, name)
    del cls.__annotations__


def add_named_tuple_methods(cls: type, fields: tuple[str, ...], defaults: list[Any]) -> None:
    made = collections.namedtuple(cls.__name__, fields, rename=True, defaults=defaults)  # type: ignore[misc]
    for name, value in vars(made).items():
        if name not in ("__module__", "__doc__"):
            setattr(cls, name, value)


def _dataclass_generator(cls: type) -> _Generator:
    parameters = vars(cls)["__dataclass_params__"]
    fields = []
    for name, field in vars(cls)["__dataclass_fields__"].items():
        given = {option: getattr(field, option) for option in _FIELD_OPTIONS}
        given = {key: value for key, value in given.items() if value is not dataclasses.MISSING}
        kind = _FIELD_KINDS[field._field_type.name]
        fields.append((name, kind, field.type, given | {"metadata": dict(field.metadata)}))
    options = {option: getattr(parameters, option) for option in _CLASS_OPTIONS}
    return add_dataclass_methods, (options, fields, hasattr(cls, "__post_init__"))


def _named_tuple_generator(cls: type) -> _Generator:
    return add_named_tuple_methods, (vars(cls)["_fields"], list(cls.__new__.__defaults__ or ()))


def _lazy_annotations(cls: type) -> dict[str, Any] | None:
    """From Python 3.14 on, a class holds a function that computes its annotations."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(cls)
        except NameError:
            return annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    return None


def _has_same(sample: type, name: str, value: Any) -> bool:
    """Whether the generator makes this method, and nobody has replaced or wrapped it."""
    generated = _instructions(vars(sample).get(name))
    return bool(generated) and generated == _instructions(value)


def _instructions(method: Any) -> list[tuple[Any, ...]]:
    """Those of a method, and of each function that it wraps."""
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType):
        return []
    code, wrapped = function.__code__, getattr(function, "__wrapped__", None)
    return [
        (code.co_code, code.co_names, code.co_varnames, code.co_consts),
        *_instructions(wrapped),
    ]


def _is_enums_own(name: str) -> bool:
    return name[0] == name[-1] == "_" and not name.startswith("__") and name != "_missing_"
