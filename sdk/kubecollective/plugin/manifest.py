"""Reads a CollectiveGroup from a YAML file, for the commands `local` and `submit`."""

from __future__ import annotations

from typing import Any, BinaryIO

import yaml

from kubecollective.api import API_VERSION, KIND, GroupSpec, validate_spec
from kubecollective.errors import Error

#: The API server's limit on the size of a request.
MAX_BYTES = 3 << 20
_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}


class _Loader(yaml.SafeLoader):
    """Reads YAML as kubectl does: a date stays a string, and a duplicate key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read(file: BinaryIO) -> tuple[str, GroupSpec]:
    """Return the name and the spec of the file's only group."""
    group = read_document(file)
    metadata = group.get("metadata")
    name = metadata.get("name", "") if isinstance(metadata, dict) else ""
    return name, validate_spec(group.get("spec") or {})


def read_document(file: BinaryIO) -> dict[str, Any]:
    """Return the file's only group, as it is written. Objects of other kinds are ignored."""
    source, data = getattr(file, "name", "the manifest"), file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Error(f"{source} is larger than {MAX_BYTES >> 20} MiB, which no manifest is")
    try:
        documents = list(yaml.load_all(data, _Loader))
    except yaml.YAMLError as error:
        raise Error(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise Error(f"{source} is nested too deeply") from None
    groups = [each for each in documents if isinstance(each, dict) and each.get("kind") == KIND]
    if len(groups) != 1:
        raise Error(f"{source} must hold one object with `kind: {KIND}`, and holds {len(groups)}")
    (group,) = groups
    if group.get("apiVersion") != API_VERSION:
        raise Error(f"{source}: apiVersion must be {API_VERSION}, not {group.get('apiVersion')!r}")
    if unknown := sorted(map(str, group.keys() - _FIELDS)):
        raise Error(f"{source}: unknown field {unknown[0]!r}: check its spelling and its place")
    return group
