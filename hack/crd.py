"""Generate the CRD from the models, for crds/ and for the chart.

The chart's copy is a template, because Helm never upgrades what is in a chart's crds/ folder.
"""

import argparse
import sys
from typing import Any

import yaml

from hack import pod_schema
from hack.generated import write_or_check
from hack.paths import ROOT
from hack.pod_schema import Schema
from kubecollective.api import GROUP, KIND, PLURAL, VERSION, CollectiveGroup
from kubecollective.api.fields import MAX_LABELS
from kubecollective.api.rules import RULES

COMMAND = "python -m hack.crd"
NAME_MESSAGE = "metadata.name becomes a label value on the pods: shorten it to 63 characters"

_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Ready", "integer", ".status.readyRanks", 0),
    ("Ranks", "integer", ".status.worldSize", 0),
    ("Backend", "string", ".status.backend", 0),
    ("Epoch", "integer", ".status.epoch", 0),
    ("Restarts", "integer", ".status.restarts", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    # Those that may be empty come last, so that a script can count the columns before them.
    ("Step", "integer", ".status.progress.step", 0),
    ("Goodput%", "integer", ".status.progress.goodputPercent", 0),
    ("Straggler", "integer", ".status.progress.straggler.rank", 0),
    ("Message", "string", '.status.conditions[?(@.type=="Ready")].message', 1),
]
#: Neither path may reach into a list. The second is required, and Kubernetes reads it as 0.
_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}


def _convert(node: Schema, definitions: dict[str, Schema], *, defaults: bool) -> Schema:
    """Turn pydantic's JSON Schema into a structural one: no references, unions or nulls."""
    node = dict(node)
    if "anyOf" in node:
        value, *others = (option for option in node.pop("anyOf") if option != {"type": "null"})
        if others:  # The one union that Kubernetes has.
            value = {"x-kubernetes-int-or-string": True, "maxLength": others[0]["maxLength"]}
        node = value | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    default = node.pop("default", None)
    if defaults and default is not None:
        # An empty object is enough: the API server then fills in the defaults of its fields.
        node["default"] = {} if isinstance(default, dict) else default
    if kind := node.get("x-shaped-like"):
        own = {key: node[key] for key in ("description", "x-shaped-like") if key in node}
        return own | pod_schema.structural(kind)
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _convert(node[key], definitions, defaults=defaults)
    if "properties" in node:
        node["properties"] = {
            name: _convert(field, definitions, defaults=defaults)
            for name, field in node.pop("properties").items()
        }
    return node


def _at(node: Schema, path: str) -> Schema:
    for step in filter(None, path.split(".")):
        if step == "*":
            node = node.get("items") or node["additionalProperties"]
        else:
            node = node["properties"][step]
    return node


def schema() -> Schema:
    """Return the resource's schema, in which `x-shaped-like` marks Kubernetes' own types."""
    model = CollectiveGroup.model_json_schema()
    spec = _convert(model["properties"]["spec"], model["$defs"], defaults=True)
    status = _convert(model["properties"]["status"], model["$defs"], defaults=False)

    # The API server takes no rule on a map or a string whose cost it cannot bound.
    for owner in ("workers.*", "head", "cpuPods"):
        labels = _at(spec, f"{owner}.template.metadata.labels")
        labels["maxProperties"] = MAX_LABELS
        labels["additionalProperties"]["maxLength"] = 63
    for rule in RULES:
        validation = {"rule": rule.cel, "message": rule.message}
        if rule.field:
            validation["fieldPath"] = f".{rule.field}"
        _at(spec, rule.path).setdefault("x-kubernetes-validations", []).append(validation)

    # GitOps tools read an object without a status as healthy. With these, a new one is not.
    status["default"] = {}
    _at(status, "observedGeneration")["default"] = -1
    conditions = _at(status, "conditions")
    conditions |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    conditions["items"]["required"] = ["type", "status"]

    return {
        "description": " ".join(model["description"].split()),
        "type": "object",
        "required": ["spec"],
        "x-kubernetes-validations": [
            {"rule": "size(self.metadata.name) <= 63", "message": NAME_MESSAGE}
        ],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
    }


def definition(annotations: dict[str, str] | None = None) -> Schema:
    columns = [
        {"name": name, "type": kind, "jsonPath": path} | ({"priority": wide} if wide else {})
        for name, kind, path, wide in _COLUMNS
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"}
        | ({"annotations": annotations} if annotations else {}),
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": KIND,
                "plural": PLURAL,
                "singular": KIND.lower(),
                "shortNames": ["cg"],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, "scale": _SCALE},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema()},
                }
            ],
        },
    }


class _Dumper(yaml.SafeDumper):
    """Writes our fields as blocks, and each of Kubernetes' own schemas on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_schema(self, data: Schema) -> yaml.MappingNode:
        fields = {key: value for key, value in data.items() if key != "x-shaped-like"}
        node = self.represent_dict(fields)
        if len(fields) < len(data):
            for _, child in node.value:
                if isinstance(child, yaml.CollectionNode):
                    child.flow_style = True
        return node


_Dumper.add_representer(dict, _Dumper.represent_schema)


def render(annotations: dict[str, str] | None = None) -> str:
    text = yaml.dump(definition(annotations), Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return f"# Generated from sdk/kubecollective/api by `{COMMAND}`. Do not edit.\n{text}"


def main() -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on drift, and write nothing")
    check = parser.parse_args().check
    # Deleting a CRD deletes every group, so an uninstall must leave it in place.
    kept = render(
        {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false"}
    )
    files = {
        ROOT / "crds" / f"{PLURAL}.{GROUP}.yaml": render(),
        ROOT / "charts/kubecollective/templates/crd.yaml": (
            "{{- if .Values.crd.install }}\n" + kept + "{{- end }}\n"
        ),
    }
    return write_or_check(files, check=check, command=COMMAND)


if __name__ == "__main__":
    sys.exit(main())
