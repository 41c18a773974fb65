"""Validates a spec without an API server, with the messages that the API server would give."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from kubecollective.api.model import Model
from kubecollective.api.rules import DOMAIN, RULES
from kubecollective.api.spec import GroupSpec


class InvalidSpec(ValueError):
    """The spec is invalid. `problems` holds one `field: message` line for each error."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n  ".join(["invalid CollectiveGroup spec:", *self.problems])


def validate_spec(data: Mapping[str, Any]) -> GroupSpec:
    """Parse a spec. Raises `InvalidSpec` for unknown fields, wrong types and broken rules.

    The contents of `env`, `tolerations`, `resources` and `template` follow Kubernetes' own schemas,
    which only the API server can check: send it `fieldValidation=Strict`.
    """
    spec = parse_spec(data)
    # The API server's rules cannot count the GPUs that a template asks for.
    if problems := dict.fromkeys(_broken_rules(spec.with_gpu_field_only())):
        raise InvalidSpec(*problems)
    return spec


def parse_spec(data: Mapping[str, Any]) -> GroupSpec:
    """As `validate_spec`, but without the rules, for a spec that is yet to be completed."""
    try:
        document = json.dumps(_without_nulls(data))
    except TypeError as error:
        raise InvalidSpec(f"spec: must hold only JSON values: {error}") from None
    except RecursionError:
        raise InvalidSpec("spec: is nested too deeply, or holds itself") from None
    try:
        return GroupSpec.model_validate_json(document, strict=True, extra="forbid")
    except ValidationError as error:
        raise InvalidSpec(*map(_describe_error, error.errors())) from None


def check_name(name: str) -> None:
    """Raise `InvalidSpec` for a group name that the API server would reject."""
    if not (isinstance(name, str) and len(name) <= 63 and re.fullmatch(DOMAIN, name)):
        raise InvalidSpec(
            f"metadata.name: {name!r} must be at most 63 lower-case letters, digits, '-' or '.', "
            "with a letter or digit at each end"
        )


def _without_nulls(value: Any) -> Any:
    """Drop null fields, which the API server treats as absent."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(item) for item in value]
    return value


def _describe_error(error: Mapping[str, Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    unknown = error["type"] == "extra_forbidden"
    message = "unknown field: check its spelling and its place" if unknown else error["msg"]
    return f"spec{''.join(steps)}: {message}"


def _broken_rules(spec: GroupSpec) -> Iterator[str]:
    for rule in RULES:
        for where, value in _values_at(spec, rule.path.split(".") if rule.path else [], "spec"):
            try:
                if not rule.holds(value):
                    yield f"{where}{'.' if rule.field else ''}{rule.field}: {rule.message}"
            except (AttributeError, TypeError):  # The models do not check Kubernetes' own types.
                yield f"{where}: {value!r} has the wrong type for this field"


def _values_at(value: Any, steps: Sequence[str], where: str) -> Iterator[tuple[str, Any]]:
    """Yield each value at the path `steps`, with its path as the API server writes it."""
    if value is None:
        return
    if not steps:
        yield where, value
        return
    step, rest = steps[0], steps[1:]
    if step == "*" and isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values_at(item, rest, f"{where}[{key}]")
    elif isinstance(value, Model):
        yield from _values_at(getattr(value, to_snake(step)), rest, f"{where}.{step}")
    elif isinstance(value, dict):
        yield from _values_at(value.get(step), rest, f"{where}.{step}")
