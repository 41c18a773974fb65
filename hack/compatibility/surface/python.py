"""The Python names and signatures, and the distribution's entry points.

A class that is not exported is recorded under the expression that gives an instance, such as
`kubecollective.Group.role().reset`, so its own name is free to change.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomllib
from pydantic import BaseModel

from hack.compatibility.surface import Surface

PACKAGES = ("kubecollective", "kubecollective_operator", "kubecollective_worker")
_PUBLIC_MODULES = ("kubecollective", "kubecollective.api", "kubecollective.errors")
_OTHER_PUBLIC_NAMES = ("kubecollective_worker.ray_backend.register",)
_PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")

_Items = Iterator[tuple[str, dict[str, Any]]]


def read(tree: Path) -> Surface:
    exports = dict(_exports())
    classes = {value for value in exports.values() if inspect.isclass(value)}
    surface = {
        f"python {path}": properties
        for name, value in exports.items()
        for path, properties in _describe(name, value, classes)
    }
    return surface | dict(_distribution(project(tree)))


def project(tree: Path) -> dict[str, Any]:
    return dict(tomllib.loads((tree / "pyproject.toml").read_text())["project"])


def loaded_values() -> Iterator[Any]:
    """The globals of each of the product's modules that has been imported."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PACKAGES:
            yield from vars(module).values()


def is_ours(value: object) -> bool:
    return inspect.isclass(value) and value.__module__.partition(".")[0] in PACKAGES


def _distribution(project: dict[str, Any]) -> _Items:
    yield "distribution", {"name": project["name"], "python": project["requires-python"]}
    for extra in project["optional-dependencies"]:
        yield f"distribution extra {extra}", {}
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    for group, targets in groups.items():
        for name, target in targets.items():
            yield f"entry point {group} {name}", {"loads": callable(_resolve(target))}


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _exports() -> Iterator[tuple[str, Any]]:
    names = list(_OTHER_PUBLIC_NAMES)
    for module in map(importlib.import_module, _PUBLIC_MODULES):
        classes = [name for name, value in vars(module).items() if is_ours(value)]
        names += [f"{module.__name__}:{name}" for name in getattr(module, "__all__", classes)]
    for name in names:
        if (value := _resolve(name)) is not None:
            yield name.replace(":", "."), value


def _describe(path: str, value: Any, described: set[type]) -> _Items:
    if inspect.isclass(value):
        yield path, _constructor(value)
        yield from _members(path, value, described)
    elif typing.get_origin(value) is typing.Literal:
        yield path, {"enum": list(typing.get_args(value))}
    elif callable(value):
        yield from _function(path, value, described)
    else:
        yield path, {"maximum" if ".MAX_" in path else "value": value}


def _constructor(cls: type) -> dict[str, Any]:
    """Users build only models and exceptions. Other instances come from the product."""
    if issubclass(cls, BaseModel):
        return {"required": [name for name, f in cls.model_fields.items() if f.is_required()]}
    if not issubclass(cls, BaseException):
        return {}
    bases = {"bases": [base.__name__ for base in cls.__mro__[1:-1]]}
    own = inspect.isfunction(cls.__init__)
    return bases | ({"signature": _signature(cls)} if own else {})


def _function(path: str, function: Callable[..., Any], described: set[type]) -> _Items:
    yield path, {"signature": _signature(function), "async": inspect.iscoroutinefunction(function)}
    yield from _result(f"{path}()", function, _return_annotation(function), described)


def _members(path: str, cls: type, described: set[type]) -> _Items:
    seen: set[str] = set()
    for owner in filter(is_ours, cls.__mro__):
        annotations = inspect.get_annotations(owner)
        for name in {*vars(owner), *annotations, *_assigned_to_self(owner)} - seen:
            seen.add(name)
            if name not in _PROTOCOL_METHODS and (name[0] == "_" or name in vars(BaseModel)):
                continue
            where, member = f"{path}.{name}", vars(owner).get(name)
            if inspect.isfunction(member) and name not in annotations:
                yield from _function(where, member.__get__(owner), described)
            elif isinstance(member, classmethod | staticmethod):
                yield from _function(where, getattr(owner, name), described)
            else:
                getter = member.fget if isinstance(member, property) else None
                annotation = _return_annotation(getter) if getter else annotations.get(name)
                yield where, {"attribute": True}
                yield from _result(where, owner, annotation, described)


def _assigned_to_self(cls: type) -> set[str]:
    return {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def _return_annotation(function: Callable[..., Any]) -> Any:
    return getattr(function, "__annotations__", {}).get("return")


def _result(path: str, owner: Any, annotation: Any, described: set[type]) -> _Items:
    """The members of our classes that an annotation names.

    It is searched as text, because it may also name what is imported only for type checkers.
    """
    scope = vars(sys.modules[owner.__module__])
    for word in re.findall(r"\b[A-Z]\w+\b", str(annotation or "")):
        found = [scope[word]] if word in scope else loaded_values()
        named = {cls for cls in found if is_ours(cls) and (word in scope or cls.__name__ == word)}
        if len(named) == 1 and not named & described:
            yield from _members(path, next(iter(named)), described | named)


def _signature(function: Callable[..., Any]) -> str:
    """As in source, with no annotations, and with `...` for a default that is not a literal."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _literal(default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return default
    try:
        return ast.literal_eval(repr(default))
    except (SyntaxError, ValueError):
        return ...
