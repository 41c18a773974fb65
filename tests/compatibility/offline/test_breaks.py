"""Which changes to one item of the surface count as breaks."""

import pytest

from hack.compatibility import breaks


def compare(key, before, after):
    old, new = ({} if value is None else {key: value} for value in (before, after))
    return breaks.in_surface({"item": old}, {"item": new})


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("signature", "(a)", "(a, b=1, *, c=2)"),
        ("signature", "(a)", "(a=1)"),
        ("signature", "(a, /)", "(renamed)"),
        ("signature", "(*, a=1, b=2)", "(b=2, a=1)"),
        ("signature", "(*args, **kwargs)", "(*values, **options)"),
        ("maximum", 4, 5),
        ("maximum", 4, None),
        ("minimum", 1, 0),
        ("enum", ["a"], ["a", "b"]),
        ("enum", ["a"], None),
        ("type", "integer", ["integer", "string"]),
        ("required", ["a"], None),
        ("pattern", "a+", None),
        ("labels", ["a"], ["a", "b"]),
        ("rules", ["self.a > 0"], None),
    ],
)
def test_a_change_that_accepts_all_that_was_accepted_passes(key, before, after):
    assert compare(key, before, after) == []


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("signature", "(a)", "(renamed)"),
        ("signature", "(a)", "(a, /)"),
        ("signature", "(a)", "(*, a)"),
        ("signature", "(a, b)", "(b, a)"),
        ("signature", "(a)", "(a, *, b)"),
        ("signature", "(a=1)", "(a=2)"),
        ("signature", "(a=None)", "(a)"),
        ("signature", "(a, *args)", "(a)"),
        ("signature", "(a, /, *args)", "(a, b=1, /, *args)"),
        ("signature", "(a, /, **kwargs)", "(a, /, *, retries=0, **kwargs)"),
        ("signature", "(a, /, **kwargs)", "(a, **kwargs)"),
        ("signature", "()", None),
        ("maximum", 4, 3),
        ("maxItems", None, 100),
        ("minimum", 0, 1),
        ("minimum", None, 0),
        ("enum", None, ["a"]),
        ("type", "integer", "string"),
        ("required", None, ["a"]),
        ("pattern", None, "a+"),
        ("default", None, 1),
        ("default", 1, None),
        ("rules", None, ["self.a > 0"]),
    ],
)
def test_a_change_that_refuses_or_alters_a_released_use_is_a_break(key, before, after):
    assert len(compare(key, before, after)) == 1


def test_a_new_rule_about_a_new_field_passes():
    released = {"role": {}, "role.replicas": {}}
    rule = "!has(self.minReplicas) || self.minReplicas <= self.replicas"
    today = released | {"role": {"rules": [rule]}, "role.minReplicas": {}}
    assert breaks.in_surface(released, today) == []


def test_the_parts_of_what_is_gone_are_not_listed():
    released = {"spec.gpu": {}, "spec.gpu.count": {}, "spec.gpus": {}}
    assert breaks.in_surface(released, {}) == ["spec.gpu: is gone", "spec.gpus: is gone"]
