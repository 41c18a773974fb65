"""Turns a manifest, which may be that of a warm group, into the job that `submit` creates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kubecollective.api import (
    GROUP_LABEL,
    WAKE_ANNOTATION,
    CollectiveGroup,
    GroupSpec,
    Metadata,
    validate_spec,
)
from kubecollective.api.validation import check_name, parse_spec
from kubecollective.errors import Error
from kubecollective.plugin.options import required_role

#: These describe the object that the manifest was read from, and not the job.
_NOT_COPIED = ("kubectl.kubernetes.io/last-applied-configuration", WAKE_ANNOTATION)


@dataclass(frozen=True)
class Job:
    name: str
    #: None for the context's own.
    namespace: str | None
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    spec: GroupSpec
    #: The manifest's fields that only a warm group can have.
    left_out: Sequence[str]


def make(
    document: Mapping[str, Any],
    name: str,
    command: Sequence[str],
    role: str | None,
    namespace: str | None,
) -> Job:
    check_name(name)
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict) or not isinstance(metadata.get("namespace") or "", str):
        raise Error("the manifest's metadata must be a mapping, and its namespace must be text")
    own_namespace = metadata.get("namespace")
    if namespace and own_namespace and namespace != own_namespace:
        raise Error(
            f"the manifest has the namespace {own_namespace}, and the command line has "
            f"{namespace}: remove one"
        )
    given = parse_spec(document.get("spec") or {})
    spec = given.model_dump(mode="json", by_alias=True, exclude_unset=True)
    _rename_in_selectors(spec, metadata.get("name"), name)
    left_out = ["spec.idleSuspendSeconds"] if spec.pop("idleSuspendSeconds", None) else []
    if command:
        chosen = required_role(CollectiveGroup(metadata=Metadata(name=name), spec=given), role)
        index = given.workers.index(given.role(chosen))
        spec["workers"][index]["command"] = list(command)
        if spec["workers"][index].pop("actor", None):
            left_out.append(f"spec.workers[{index}].actor")
    elif role or not given.is_job:
        raise Error("give the command to run after --, as in: -- python train.py")
    annotations = {k: v for k, v in _texts(metadata, "annotations").items() if k not in _NOT_COPIED}
    labels = _texts(metadata, "labels")
    return Job(name, namespace or own_namespace, labels, annotations, validate_spec(spec), left_out)


def _rename_in_selectors(part: Any, old: object, new: str) -> None:
    """Make the selectors that mean the group's own pods, as in an anti-affinity, mean the job's."""
    match part:
        case {"matchLabels": dict(labels)} if old and labels.get(GROUP_LABEL) == old:
            labels[GROUP_LABEL] = new
        case {"key": key, "values": list(values)} if key == GROUP_LABEL:
            part["values"] = [new if value == old else value for value in values]
    if isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            _rename_in_selectors(child, old, new)


def _texts(metadata: Mapping[str, Any], field: str) -> dict[str, str]:
    found = metadata.get(field) or {}
    if not isinstance(found, dict) or not all(
        isinstance(text, str) for pair in found.items() for text in pair
    ):
        raise Error(f"the manifest's metadata.{field} must map text to text: put it in quotes")
    return found
