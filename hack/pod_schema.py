"""Kubernetes' own pod template schema, kept in pod_schema.json so that the CRD needs no cluster.

To follow a new Kubernetes version:

    kubectl get --raw /openapi/v3/api/v1 | python -m hack.pod_schema && python -m hack.crd
"""

import json
import sys
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

STORE = Path(__file__).with_suffix(".json")

# OpenAPI describes these by their Go types. A CRD needs explicit schemas for them.
_INT_OR_STRING: Schema = {
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "x-kubernetes-int-or-string": True,
}
_STRINGS: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
_REPLACED: dict[str, Schema] = {
    "IntOrString": _INT_OR_STRING,
    "Quantity": _INT_OR_STRING
    | {"pattern": "^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"},
    "ObjectMeta": {"type": "object", "properties": {"annotations": _STRINGS, "labels": _STRINGS}},
}
_KEPT = (
    "type",
    "format",
    "required",
    "x-kubernetes-list-type",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-map-type",
    "x-kubernetes-patch-merge-key",
)


def extract(openapi: Schema) -> dict[str, Schema]:
    """Return the definitions that a pod template reaches, by short name, without descriptions."""
    schemas = openapi["components"]["schemas"]
    found: dict[str, Schema] = {}

    def trim(node: Schema) -> Schema:
        trimmed = {key: node[key] for key in _KEPT if key in node}
        if reference := node.get("allOf", [node])[0].get("$ref"):
            name = reference.rpartition(".")[2]
            if name not in found and name not in _REPLACED:
                found[name] = trim(schemas[reference.rpartition("/")[2]])
            return {"$ref": name}
        if "properties" in node:
            trimmed["properties"] = {k: trim(v) for k, v in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if key in node:
                trimmed[key] = trim(node[key])
        return trimmed

    trim({"$ref": "io.k8s.api.core.v1.PodTemplateSpec"})
    return found


def load() -> dict[str, Schema]:
    definitions: dict[str, Schema] = json.loads(STORE.read_text(encoding="utf-8"))
    return definitions


def structural(name: str) -> Schema:
    """Return one definition in the form that a CRD takes, with the pod spec made partial."""
    definitions = load() | _REPLACED
    pod = definitions["PodSpec"]
    pod["required"].remove("containers")
    del pod["properties"]["ephemeralContainers"]  # no pod can be created with them
    # The key of a keyed list must be required or have a default.
    definitions["ContainerPort"]["properties"]["protocol"]["default"] = "TCP"
    definitions["LocalObjectReference"]["properties"]["name"]["default"] = ""

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"]])
        return {
            key: inline(value)
            for key, value in node.items()
            if key != "x-kubernetes-patch-merge-key" and value != []
        }

    schema: Schema = inline(definitions[name])
    return schema


def main() -> None:
    lines = (
        f"{json.dumps(name)}: {json.dumps(schema, sort_keys=True, separators=(',', ':'))}"
        for name, schema in sorted(extract(json.load(sys.stdin)).items())
    )
    STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
