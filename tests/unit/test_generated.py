"""The generated CRD and API reference."""

import json

import yaml

from hack import crd, reference
from hack.generated import write_or_check
from hack.paths import ROOT

CRD = ROOT / "crds/collectivegroups.kubecollective.io.yaml"


def undescribed(node, path):
    node = node.get("items", node)
    if "x-shaped-like" not in node:
        for name, field in node.get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")


def test_every_field_of_ours_has_a_description():
    fields = crd.schema()["properties"]
    assert [*undescribed(fields["spec"], "spec"), *undescribed(fields["status"], "status")] == []


def test_the_crd_fits_the_annotation_of_a_client_side_apply():
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    assert len(json.dumps(yaml.load(CRD.read_text(), loader))) < 262_144


def test_the_reference_gives_types_bounds_and_defaults():
    page = reference.render()
    assert "| `replicas` | integer, 1 to 4096 | `1` |" in page
    assert "| `workers` | list (at most 16) of object | required |" in page
    assert "| `standby` | boolean | `true` |" in page
    assert "### `status.workers[].pods[]`" in page


def test_a_check_names_the_drifted_file_and_leaves_it_alone(tmp_path, capsys):
    path = tmp_path / "new" / "file"
    assert write_or_check({path: "one"}, check=True, command="make it") == 1
    assert write_or_check({path: "one"}, check=False, command="make it") == 0
    assert write_or_check({path: "one"}, check=True, command="make it") == 0
    capsys.readouterr()
    assert write_or_check({path: "two"}, check=True, command="make it") == 1
    assert capsys.readouterr().err == f"{path} is out of date: run `make it`\n"
    assert path.read_text() == "one"
