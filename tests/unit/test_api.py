"""The API models: defaults, validation, and reading objects of other versions."""

import pickle

import pytest

from kubecollective.api import CollectiveGroup, GroupSpec, GroupStatus, InvalidSpec, validate_spec
from kubecollective.api.rules import RULES
from tests.spec_cases import ACCEPTED, BROKEN_RULES, EVERY_FIELD, MALFORMED, group, role


def problems(spec):
    with pytest.raises(InvalidSpec) as raised:
        validate_spec(spec)
    return raised.value.problems


@pytest.mark.parametrize(
    ("fields", "ranks", "world_size", "gpus", "backend"),
    [
        ({}, 1, 1, 0, "gloo"),
        ({"replicas": 3, "ranksPerPod": 2}, 2, 6, 0, "gloo"),
        ({"gpu": {}}, 1, 1, 1, "nccl"),
        ({"replicas": 4, "gpu": {"count": 8}}, 8, 32, 8, "nccl"),
        ({"replicas": 4, "gpu": {"count": 8}, "ranksPerPod": 2}, 2, 8, 8, "nccl"),
    ],
)
def test_ranks_and_backend_follow_the_gpus(fields, ranks, world_size, gpus, backend):
    spec = validate_spec(role(**fields))
    (only,) = spec.workers
    assert (only.ranks, only.world_size, only.gpu_count) == (ranks, world_size, gpus)
    assert spec.backend_of(only) == backend


def test_an_explicit_backend_applies_to_every_role_and_world_size_sums_the_roles():
    spec = validate_spec(EVERY_FIELD | {"backend": "gloo"})
    assert [spec.backend_of(each) for each in spec.workers] == ["gloo", "gloo"]
    assert spec.world_size == 17


@pytest.mark.parametrize("spec", ACCEPTED.values(), ids=ACCEPTED)
def test_a_valid_spec_survives_a_round_trip(spec):
    parsed = validate_spec(spec)
    assert GroupSpec.model_validate(parsed.to_dict()) == parsed


@pytest.mark.parametrize(("spec", "field", "hint"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_broken_rule_names_the_field_and_the_fix(spec, field, hint):
    (problem,) = problems(spec)
    assert problem.startswith(f"spec.{field}: ")
    assert hint in problem


@pytest.mark.parametrize(("spec", "field"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_value_is_named(spec, field):
    assert problems(spec)[0].startswith(f"spec.{field}: ")


def test_every_rule_has_a_case_that_breaks_it():
    reported = [problem for spec, _, _ in BROKEN_RULES.values() for problem in problems(spec)]
    assert [r for r in RULES if not any(p.endswith(r.message) for p in reported)] == []


def test_all_broken_rules_are_reported_together_and_the_error_can_be_pickled():
    with pytest.raises(InvalidSpec) as raised:
        validate_spec({"backend": "nccl", **role(command=[])})
    lines = str(pickle.loads(pickle.dumps(raised.value))).splitlines()
    assert [line.split(":")[0].strip() for line in lines[1:]] == [
        "spec.backend",
        "spec.workers[0].command",
    ]


@pytest.mark.parametrize(
    "spec",
    [
        role(template={"spec": "text"}),
        role(template={"spec": {"containers": ["worker"]}}),
        role(template={"metadata": {"labels": {"a": 1}}}),
        group(image=object()),
    ],
)
def test_nonsense_is_an_invalid_spec_and_not_a_crash(spec):
    assert problems(spec)[0].startswith("spec")


def test_snake_case_fields_are_accepted_and_sent_as_camel_case():
    spec = validate_spec({"workers": ({"ranks_per_pod": 2, "node_selector": {"a_b": "c"}},)})
    assert CollectiveGroup(metadata={"name": "demo"}, spec=spec).to_manifest() == {
        "apiVersion": "kubecollective.io/v1alpha1",
        "kind": "CollectiveGroup",
        "metadata": {"name": "demo"},
        "spec": role(ranksPerPod=2, nodeSelector={"a_b": "c"}),
    }


def test_an_object_from_another_version_is_readable():
    stored = CollectiveGroup.model_validate(
        {
            "metadata": {"name": "demo", "managedFields": []},
            "spec": role(role="Refused_Today", addedLater=1),
            "status": {"phase": "AddedLater", "conditions": [{"type": "Ready", "status": "True"}]},
        }
    )
    assert stored.status.phase == "AddedLater"
    assert stored.status.condition("Ready").status == "True"
    assert stored.status.condition("Stalled") is None


def test_an_empty_status_has_observed_no_generation():
    assert GroupStatus().observed_generation == -1


@pytest.mark.parametrize(
    ("given", "expected"),
    [(None, 0), (1500, 1500), ("7", 7), ("100G", 10**11), ("2.5k", 2500), ("1.5Mi", 1572864)],
)
def test_the_minimum_bandwidth_is_parsed_as_a_kubernetes_quantity(given, expected):
    spec = validate_spec({"workers": [{}], "verification": {"minBusBandwidth": given}})
    assert spec.verification.min_bytes_per_second == expected
