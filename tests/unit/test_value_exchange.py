"""What one rank holds for a collective on values, in a group too large to start."""

from types import SimpleNamespace

import pytest

from kubecollective_worker import values

SIZE = 1024
#: A rank's row in the first all-gather, and its small value.
BYTES_FOR_EACH_RANK = 400


class IdenticalRanks:
    """A process group as rank 0 sees it, if every other rank sends just what it sends."""

    def __init__(self):
        self.received_bytes = 0

    def rank(self):
        return 0

    def size(self):
        return SIZE

    def allgather(self, outputs, inputs, options):
        for row in outputs[0]:
            self._receive(row, inputs[0])

    def all_to_all_single(self, output, tensor, recv_sizes, send_sizes, options):
        for part in output.split(recv_sizes):
            self._receive(part, tensor[: send_sizes[0]])
        return SimpleNamespace(wait=lambda: None)

    def broadcast(self, tensors, options):
        return SimpleNamespace(wait=lambda: None)

    def _receive(self, into, tensor):
        into.copy_(tensor)
        self.received_bytes += into.nbytes


@pytest.mark.parametrize(
    ("collective", "arguments", "expected"),
    [
        (values.barrier, [], None),
        (values.broadcast, [7], 7),
        (values.all_gather, [7], [7] * SIZE),
        (values.gather, [7], [7] * SIZE),
        (values.scatter, [range(7, 7 + SIZE)], 7),
        (values.all_to_all, [range(7, 7 + SIZE)], [7] * SIZE),
        (values.reduce_scatter, [range(7, 7 + SIZE)], 7 * SIZE),
        (values.all_reduce, [7, max], 7),
    ],
)
def test_a_rank_receives_a_fixed_amount_from_each_other_rank(collective, arguments, expected):
    group = IdenticalRanks()
    assert collective(*arguments, group=group) == expected
    assert group.received_bytes <= SIZE * BYTES_FOR_EACH_RANK
