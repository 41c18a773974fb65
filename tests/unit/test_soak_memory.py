"""The soak's verdict on memory."""

import pytest

from bench import soak_memory


@pytest.mark.parametrize(
    ("early", "late", "flat"),
    [(1000, 900, True), (1000, 1100, True), (1000, 1101, False)],
)
def test_memory_may_grow_by_a_tenth(early, late, flat):
    assert soak_memory.is_flat(early, late) is flat


@pytest.mark.parametrize(("early", "late"), [(0, 0), (1000, 0), (None, 1000), (1000, None)])
def test_memory_that_was_not_measured_is_not_flat(early, late):
    assert not soak_memory.is_flat(early, late)


@pytest.mark.parametrize("commands", [[], ["raylet"], ["sleep 1", "sleep 2"]])
def test_a_pattern_that_matches_no_process_or_several_is_an_error(commands):
    with pytest.raises(RuntimeError, match="Expected one process"):
        soak_memory.kibibytes_of("sleep", [(1, command, 100) for command in commands])
