"""The fields of the CRD and the chart's values, each with what its schema accepts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hack.compatibility.surface import Surface

Json = dict[str, Any]

#: These keywords hold prose, or other schemas.
_NOT_PROPERTIES = {"$defs", "$schema", "definitions", "description", "items", "properties", "title"}


def read(tree: Path) -> Surface:
    return _crd_fields(crd(tree)["spec"]) | _chart_values(tree / "charts" / "kubecollective")


def crd(tree: Path) -> Json:
    text = (tree / "crds" / "collectivegroups.kubecollective.io.yaml").read_text()
    return dict(yaml.safe_load(text))


def flatten(path: str, schema: Json) -> Surface:
    """One item for each field of a JSON schema. `[]` stands for a list's items, and `.*` for a
    map's values."""
    return dict(_fields(path, schema, schema))


def _fields(path: str, node: Json, root: Json) -> Iterator[tuple[str, Json]]:
    node = _plain(node, root)
    properties = {key: value for key, value in node.items() if key not in _NOT_PROPERTIES}
    if rules := properties.pop("x-kubernetes-validations", None):
        properties["rules"] = [each["rule"] for each in rules]
    if isinstance(values := properties.pop("additionalProperties", True), dict):
        yield from _fields(f"{path}.*", values, root)
    elif not values:
        properties["closed"] = True
    yield path, properties
    if "items" in node:
        yield from _fields(f"{path}[]", node["items"], root)
    for name, child in node.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", child, root)


def _plain(node: Json, root: Json) -> Json:
    """The schema with its reference resolved, and its alternatives as one list of types."""
    node = dict(node)
    if reference := node.pop("$ref", None):
        _, section, name = reference.split("/")
        node = root[section][name] | node
    if options := [_plain(option, root) for option in node.pop("anyOf", ())]:
        merged = {key: value for option in options for key, value in option.items()}
        node = merged | node | {"type": [option["type"] for option in options]}
    return node


def _crd_fields(spec: Json) -> Surface:
    surface: Surface = {"CRD": {"group": spec["group"], "scope": spec["scope"], **spec["names"]}}
    for version in spec["versions"]:
        if not version["served"]:
            continue
        path = f"CRD {version['name']}"
        surface |= flatten(path, version["schema"]["openAPIV3Schema"])
        surface |= {f"{path} subresource {name}": {} for name in version["subresources"]}
        for column in version["additionalPrinterColumns"]:
            surface[f"{path} column {column['name']}"] = {"jsonPath": column["jsonPath"]}
    return surface


def _chart_values(chart: Path) -> Surface:
    # The default images are tagged with the version, which each release changes.
    version = yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"]
    values = yaml.safe_load((chart / "values.yaml").read_text().replace(version, "VERSION"))
    surface = flatten("chart .Values", json.loads((chart / "values.schema.json").read_text()))

    def add_defaults(path: str, value: Any) -> None:
        properties = surface.setdefault(path, {})
        if isinstance(value, dict) and value:
            # Users need not set a required value that has a default.
            properties["required"] = sorted({*properties.get("required", ())} - {*value})
            for name, child in value.items():
                add_defaults(f"{path}.{name}", child)
        else:
            properties["default"] = value

    add_defaults("chart .Values", values)
    return surface
