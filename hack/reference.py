"""Generate docs/api.md from the same schema as the CRD, so that the two cannot disagree."""

import argparse
import json
import sys
from collections.abc import Iterator

from hack import crd
from hack.generated import write_or_check
from hack.paths import ROOT
from hack.pod_schema import Schema
from kubecollective.api import API_VERSION, KIND
from kubecollective.api.rules import RULES

COMMAND = "python -m hack.reference"

_INTRODUCTION = f"""\
<!-- Generated from sdk/kubecollective/api by `{COMMAND}`. Do not edit. -->

# API reference

```yaml
apiVersion: {API_VERSION}
kind: {KIND}
metadata: {{name: demo}}
spec:
  workers:
  - {{replicas: 2, ranksPerPod: 2}}
```

The resource is namespaced, and its short name is `cg`. `kubectl explain cg.spec` prints the
descriptions on this page. [Groups](groups.md) says which changes replace a running group.
"""

_REFUSALS = """\
## What the API server refuses

Besides wrong types and values out of range, these are refused at apply, with the message shown.
kubectl also refuses unknown fields, in templates too. Other API clients must send
`fieldValidation=Strict`, or the API server drops unknown fields.
`kubecollective.api.validate_spec` runs the rules for `spec` without a cluster.

| Field | Message |
|---|---|"""


def _type(node: Schema) -> str:
    if "x-shaped-like" in node:
        return f"Kubernetes {node['x-shaped-like']}"
    if "x-kubernetes-int-or-string" in node:
        return "integer or string"
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "items" in node:
        size = f" (at most {node['maxItems']})" if "maxItems" in node else ""
        return f"list{size} of {_type(node['items'])}"
    if "additionalProperties" in node:
        return f"map of {_type(node['additionalProperties'])}"
    if "minimum" in node:
        limit = f"to {node['maximum']}" if node["maximum"] < 2**31 - 1 else "or more"
        return f"integer, {node['minimum']} {limit}"
    return "time" if node.get("format") == "date-time" else str(node["type"])


def _default(name: str, parent: Schema) -> str:
    if name in parent.get("required", ()):
        return "required"
    default = parent["properties"][name].get("default", {})
    if default == {}:
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _sections(path: str, node: Schema) -> Iterator[str]:
    """Yield the table of one object, then those of the objects inside it."""
    yield f"{'###' if '.' in path else '##'} `{path}`\n"
    yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for name, field in node["properties"].items():
        yield f"| `{name}` | {_type(field)} | {_default(name, node)} | {field['description']} |"
    yield ""
    for name, field in node["properties"].items():
        inner = field.get("items", field)
        if "properties" in inner and "x-shaped-like" not in inner:
            yield from _sections(f"{path}.{name}{'' if inner is field else '[]'}", inner)


def render() -> str:
    fields = crd.schema()["properties"]
    lines = [_INTRODUCTION, *_sections("spec", fields["spec"]), _REFUSALS]
    lines.append(f"| `metadata.name` | {crd.NAME_MESSAGE} |")
    for rule in RULES:
        path = ".".join(filter(None, ["spec", rule.path, rule.field])).replace(".*", "[]")
        lines.append(f"| `{path}` | {rule.message} |")
    return "\n".join([*lines, "", *_sections("status", fields["status"])])


def main() -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on drift, and write nothing")
    check = parser.parse_args().check
    return write_or_check({ROOT / "docs/api.md": render()}, check=check, command=COMMAND)


if __name__ == "__main__":
    sys.exit(main())
