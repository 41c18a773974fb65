"""How a cell's output and values are grouped."""

import math

from hypothesis import given
from hypothesis import strategies as st

from kubecollective.notebook.output import CellValues, Line, LineMerger


def merged(merger, arrived_by=math.inf):
    return [(line.text, ranks) for line, ranks in merger.take(arrived_by)]


def filled(*outputs):
    """Each character of a rank's output stands for a line."""
    merger = LineMerger()
    for rank, output in enumerate(outputs):
        for text in output:
            merger.add(rank, Line(text, False), 0)
    return merger


def test_ranks_that_differ_in_one_line_share_the_others():
    assert merged(filled("axbab", "abab", "aybab")) == [
        ("a", [0, 1, 2]),
        ("x", [0]),
        ("y", [2]),
        ("b", [0, 1, 2]),
        ("a", [0, 1, 2]),
        ("b", [0, 1, 2]),
    ]


def test_a_line_that_is_due_takes_later_copies_along_and_leaves_the_rest():
    merger = filled("a")
    for text in "ab":
        merger.add(1, Line(text, False), 5)
    assert merged(merger, -1) == []
    assert merged(merger, 0) == [("a", [0, 1])]
    assert merged(merger, 5) == [("b", [1])]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.booleans())))
def test_no_line_is_lost_repeated_or_out_of_its_ranks_order(events):
    merger, shown = LineMerger(), []
    for now, (rank, text, take) in enumerate(events):
        merger.add(rank, Line(text, False), now)
        shown += merged(merger, now - 3) if take else []
    shown += merged(merger)
    for rank in range(4):
        printed = [text for printer, text, _ in events if printer == rank]
        assert [text for text, ranks in shown if rank in ranks] == printed


def test_values_are_grouped_and_one_of_many_lines_starts_on_its_own():
    assert repr(CellValues(["1"] * 4 + [None, "1", "2"])) == "[ranks 0-3, 5] 1\n[rank 6] 2"
    assert repr(CellValues(["a\nb", "c"])) == "[rank 0]\na\nb\n[rank 1]\nc"
