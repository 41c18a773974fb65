"""Sends a script's or a notebook's dataclass, named tuple or enum to another version of Python.

The standard library generates parts of these classes. Those have no source, and differ between
versions. So they are left out of the pickle, and the reader's library generates its own.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
from collections.abc import Callable
from typing import Any

#: The options of `dataclass` and of `field` that all supported versions of Python have.
_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
#: What a class has of its own, even if the generator sets it too.
_NEVER_GENERATED = frozenset({"__module__", "__doc__", "__annotations__", "__post_init__"})
#: What a dataclass may take from its base, as in `__hash__ = object.__hash__`.
_BORROWED = frozenset({"__eq__", "__hash__", "__repr__"})

#: A function of this module that adds the generated attributes to a class, and its other arguments.
_Generator = tuple[Callable[..., None], tuple[Any, ...]]


def without_generated(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rewrite what cloudpickle has reduced a class to. Other kinds of class stay as they are."""
    make, arguments, (attributes, slots), _, _, set_state = reduced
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
        return reduced
    sample = type(cls.__name__, (), {})
    generate(sample, *options)
    own = {name: value for name, value in attributes.items() if not _has_same(sample, name, value)}
    return make, arguments, (generate, options, set_state, (own, slots)), None, None, restore


def restore(cls: type, state: tuple[Any, ...]) -> None:
    """Pickles name this and the two `add_` functions, so they must not move."""
    generate, options, set_state, own = state
    # A class that comes back to where it was defined, or arrives again, has them already.
    if vars(cls).keys().isdisjoint({"__dataclass_fields__", "_fields"}):
        generate(cls, *options)
    set_state(cls, own)


def add_dataclass_methods(
    cls: type, options: dict[str, bool], fields: list[tuple[Any, ...]], has_post_init: bool
) -> None:
    cls.__annotations__ = {name: kind for name, kind, _, _ in fields}
    for name, _, _, field_options in fields:
        setattr(cls, name, dataclasses.field(**field_options))
    if has_post_init and not hasattr(cls, "__post_init__"):
        setattr(cls, "__post_init__", None)  # noqa: B010  # The real one is set afterwards.
    dataclasses.dataclass(cls, **options)  # type: ignore[call-overload]
    for name, _, annotation, _ in fields:
        vars(cls)["__dataclass_fields__"][name].type = annotation


def add_named_tuple_methods(cls: type, fields: tuple[str, ...], defaults: list[Any]) -> None:
    made = collections.namedtuple(cls.__name__, fields, rename=True, defaults=defaults)  # type: ignore[misc]
    for name, value in vars(made).items():
        if name not in _NEVER_GENERATED:
            setattr(cls, name, value)


def _dataclass_generator(cls: type) -> _Generator:
    parameters = vars(cls)["__dataclass_params__"]
    fields = []
    for name, field in vars(cls)["__dataclass_fields__"].items():
        given = {option: getattr(field, option) for option in _FIELD_OPTIONS}
        given = {key: value for key, value in given.items() if value is not dataclasses.MISSING}
        # An annotation may be a string, which the reader could not look up.
        kind = {"_FIELD": object, "_FIELD_INITVAR": dataclasses.InitVar}.get(field._field_type.name)
        if kind:
            fields.append((name, kind, field.type, given | {"metadata": dict(field.metadata)}))
    options = {option: getattr(parameters, option) for option in _CLASS_OPTIONS}
    return add_dataclass_methods, (options, fields, hasattr(cls, "__post_init__"))


def _named_tuple_generator(cls: type) -> _Generator:
    attributes = vars(cls)
    defaults = list(attributes["_field_defaults"].values())
    return add_named_tuple_methods, (attributes["_fields"], defaults)


def _has_same(sample: type, name: str, value: Any) -> bool:
    """Whether the generator makes this attribute, and the class's author has not replaced it."""
    if name in _NEVER_GENERATED or name not in vars(sample) or not name.startswith("_"):
        return False
    generated = vars(sample)[name]
    return type(generated) is type(value) and _instructions(generated) == _instructions(value)


def _instructions(method: Any) -> tuple[Any, ...] | None:
    code = getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", None)
    return code and (code.co_code, code.co_names, code.co_varnames, code.co_consts)


def _is_enums_own(name: str) -> bool:
    return name[0] == name[-1] == "_" and not name.startswith("__") and name != "_missing_"
