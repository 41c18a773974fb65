"""Decides which differences from the release break its users. Additions break nobody."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

from hack.compatibility.surface import Surface

_ABSENT = object()


def _as_set(value: Any) -> set[Any]:
    return set() if value is _ABSENT else {*value} if isinstance(value, list) else {value}


def _accepts_as_much(old: Any, new: Any) -> bool:
    return new is _ABSENT or (old is not _ABSENT and _as_set(old) <= _as_set(new))


#: By property, whether a change from the first value to the second is compatible. Any other
#: property must stay as it is.
_MAY_CHANGE: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(
        ("maximum", "maxItems", "maxLength", "maxProperties"),
        lambda old, new: new is _ABSENT or (old is not _ABSENT and new >= old),
    ),
    **dict.fromkeys(
        ("minimum", "minItems", "minLength", "minProperties"),
        lambda old, new: new is _ABSENT or (old is not _ABSENT and new <= old),
    ),
    **dict.fromkeys(("enum", "type"), _accepts_as_much),
    **dict.fromkeys(
        ("bases", "labels", "repeatable", "shortNames", "categories"),
        lambda old, new: _as_set(old) <= _as_set(new),
    ),
    **dict.fromkeys(
        ("closed", "format", "pattern", "required"), lambda old, new: _as_set(old) >= _as_set(new)
    ),
}


def in_surface(released: Surface, today: Surface) -> list[str]:
    """One line for each thing that is lost or has changed incompatibly."""
    lost = released.keys() - today.keys()
    added = today.keys() - released.keys()
    lines = []
    for name in sorted(released):
        if name not in lost:
            changes = _changes(name, released[name], today[name], added)
            lines += [f"{name}: {change}" for change in changes]
        elif not any(name[: end.start()] in lost for end in re.finditer(r"[ .(\[]", name)):
            lines.append(f"{name}: is gone")  # and that goes without saying for its parts
    return lines


def in_document(released: Any, today: Any, path: str = "") -> list[str]:
    """One line for each value of a JSON document that is lost or has changed."""
    if isinstance(released, dict) and isinstance(today, dict):
        parts = [(f"{path}.{key}", part, today.get(key, _ABSENT)) for key, part in released.items()]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        parts = [(f"{path}[{n}]", part, today[n]) for n, part in enumerate(released)]
    elif today is _ABSENT:
        return [f"{path}: is gone"]
    else:
        return [] if released == today else [f"{path}: was {_show(released)}, is {_show(today)}"]
    return [line for where, old, new in parts for line in in_document(old, new, where)]


def _changes(name: str, old: dict[str, Any], new: dict[str, Any], added: set[str]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if before == after:
            continue
        if key == "rules":
            yield from _new_rules(name, _as_set(after) - _as_set(before), added)
        elif key == "signature" and after is not _ABSENT:
            yield from _signature_changes("(*args)" if before is _ABSENT else before, after)
        elif not (key in _MAY_CHANGE and _MAY_CHANGE[key](before, after)):
            yield f"{key} was {_show(before)}, is {_show(after)}"


def _new_rules(name: str, rules: set[str], added: set[str]) -> Iterator[str]:
    """Whether a CEL rule refuses a released object cannot be decided, so a new or changed rule
    passes only if it is about a new field."""
    fields = {each.rpartition(".")[2] for each in added if each.startswith(name)}
    for rule in sorted(rules):
        if not fields & set(re.findall(r"\.(\w+)", rule)):
            yield f"has a new rule on released fields: {rule}"


def _signature_changes(before: str, after: str) -> Iterator[str]:
    old, new = (
        list(inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters.values())
        for text in (before, after)
    )
    new_positions, new_keywords = _by_position(new), _by_keyword(new)
    variadic = {each.kind for each in old if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    kept, problems = set(), []
    for position, parameter in enumerate(old):
        # Each way in which a caller could pass it must lead to one and the same parameter.
        ways = []
        if parameter.kind in variadic:
            ways.append(next((each for each in new if each.kind is parameter.kind), None))
        if position in _by_position(old):
            ways.append(new_positions.get(position))
        if parameter.name in _by_keyword(old):
            ways.append(new_keywords.get(parameter.name))
        kept |= {each.name for each in ways if each}
        if not ways[0] or ways[0] is not ways[-1]:
            problems.append(f"`{parameter.name}` cannot be passed as before")
        elif parameter.default not in (Parameter.empty, ways[0].default):
            problems.append(f"`{parameter.name}` has lost its default")
    for position, parameter in enumerate(new):
        named = position in new_positions or parameter.name in new_keywords
        if named and parameter.name not in kept and parameter.default is Parameter.empty:
            problems.append(f"`{parameter.name}` is new and required")
    # `run` and its kin pass extra arguments on to the user's function.
    if Parameter.VAR_KEYWORD in variadic:
        taken = sorted(new_keywords.keys() - _by_keyword(old).keys())
        problems += [f"`{name}` takes a keyword that was passed on" for name in taken]
    if Parameter.VAR_POSITIONAL in variadic and len(new_positions) > len(_by_position(old)):
        problems.append("a new parameter takes an argument that was passed on")
    if problems:
        yield f"was {before}, is {after}: {', '.join(problems)}"


def _by_position(parameters: list[Parameter]) -> dict[int, Parameter]:
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return {position: each for position, each in enumerate(parameters) if each.kind in kinds}


def _by_keyword(parameters: list[Parameter]) -> dict[str, Parameter]:
    kinds = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return {each.name: each for each in parameters if each.kind in kinds}


def _show(value: Any) -> str:
    return "not set" if value is _ABSENT else json.dumps(value)
