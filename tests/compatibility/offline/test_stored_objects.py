"""Objects that the release's operator wrote open whole in today's models."""

import copy

import pytest
from pydantic import Field

from hack.compatibility import breaks, stored_objects, surface
from hack.compatibility.plugin_runs import json_paths
from kubecollective.api import CollectiveGroup, Failure, GroupStatus

OBJECTS = stored_objects.load()


def lost_in(model, stored):
    return breaks.in_document(stored, model.model_validate(stored).to_dict())


@pytest.mark.parametrize("name", OBJECTS)
def test_a_round_trip_through_the_models_loses_nothing(name):
    stored = copy.deepcopy(OBJECTS[name])
    stored["metadata"].pop("deletionGracePeriodSeconds", None)  # no version reads it
    assert lost_in(CollectiveGroup, stored) == []


def test_the_objects_cover_every_phase_and_every_field_of_the_status():
    released, statuses = surface.load(), [each["status"] for each in OBJECTS.values()]
    phases = {name.removeprefix("phase ") for name in released if name.startswith("phase ")}
    assert {status["phase"] for status in statuses} == phases

    root = "CRD v1alpha1.status"
    written = {path for status in statuses for path, _ in json_paths(root, status)}
    assert {name for name in released if name.startswith(root)} - written == set()


def test_a_field_that_the_models_have_renamed_is_reported():
    class RenamedFailure(Failure):
        log_tail: str = Field("", alias="log")

    class Status(GroupStatus):
        last_failure: RenamedFailure

    assert lost_in(Status, OBJECTS["failing/Failed"]["status"]) == [".lastFailure.logTail: is gone"]


def test_a_value_that_the_models_alter_is_reported():
    assert breaks.in_document({"a": [{"b": 1}]}, {"a": [{"b": "1"}], "new": 2}) == [
        '.a[0].b: was 1, is "1"'
    ]
