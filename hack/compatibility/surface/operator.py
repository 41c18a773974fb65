"""The operator's metrics, and the condition types and phases that it writes."""

import ast
import importlib
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path

from prometheus_client.metrics import MetricWrapperBase

from hack.compatibility.surface import Surface, python, schemas


def read(tree: Path) -> Surface:
    return _metrics() | _status_values(tree)


def _metrics() -> Surface:
    package = importlib.import_module("kubecollective_operator")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith(".__main__"):
            importlib.import_module(module.name)
    surface: Surface = {}
    for metric in python.loaded_values():
        if isinstance(metric, MetricWrapperBase):
            (family,) = metric.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            surface[f"metric {name}"] = {"kind": family.type, "labels": list(metric._labelnames)}
    return surface


def _status_values(tree: Path) -> Surface:
    """These are free strings in the CRD. One counts if the CRD's description of the field names
    it and the operator's source has it."""
    nodes = [
        node
        for file in tree.glob("operator/kubecollective_operator/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    # Some reasons are spelt like a condition's type, but only the type is a named constant.
    assigned = [node.value for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign)]
    (version,) = (each for each in schemas.crd(tree)["spec"]["versions"] if each["storage"])
    status = version["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"]
    condition = status["conditions"]["items"]["properties"]["type"]
    return {
        **{f"condition {value}": {} for value in _described(condition) & _constants(assigned)},
        **{f"phase {value}": {} for value in _described(status["phase"]) & _constants(nodes)},
    }


def _described(field: schemas.Json) -> set[object]:
    return set(re.findall(r"`([A-Z]\w+)`", field["description"]))


def _constants(nodes: Iterable[object]) -> set[object]:
    return {node.value for node in nodes if isinstance(node, ast.Constant)}
