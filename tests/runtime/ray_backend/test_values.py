"""`kc.all_reduce` and its siblings, on the two backends that run without a GPU."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import kubecollective as kc
from tests.runtime.ray_backend.ranks import error_of

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(params=[("gloo", "aaa"), ("ray", "aaa"), ("ray", "aba")], ids="-".join)
def on_three_ranks(request, ranks):
    backend, layout = request.param
    return lambda function: ranks.run(layout, function, backend=backend)


def test_a_named_op_reduces_every_leaf_and_keeps_its_type(on_three_ranks):
    def check(rank):
        frozen = np.arange(6, dtype=np.float32)[::-2] * (rank + 1)
        frozen.flags.writeable = False
        value = {
            "weight": torch.full((2, 3), rank + 1.0, requires_grad=True).t(),
            "arrays": [frozen, np.array(rank, dtype=np.uint32), np.empty((0, 2))],
            "pair": Pair(2**80 + rank, torch.tensor([rank], dtype=torch.int16)),
            "words": collections.Counter({f"rank {rank}": 1, "all": 2}),
            "absent": None,
        }
        total = kc.all_reduce(dict(reversed(value.items())) if rank else value)
        assert total["weight"].equal(torch.full((3, 2), 6.0))
        assert total["arrays"][0].dtype == np.float32 and total["arrays"][0].tolist() == [30, 18, 6]
        assert total["arrays"][1] == 3 and total["arrays"][2].shape == (0, 2)
        assert total["pair"].left == 3 * 2**80 + 3 and total["pair"].right.tolist() == [3]
        assert total["words"] == {"rank 0": 1, "rank 1": 1, "rank 2": 1, "all": 6}
        assert total["absent"] is None
        assert value["weight"].eq(rank + 1).all()

        mixed = [rank + 1, torch.tensor([rank + 1]), np.array([100 + rank], dtype=np.int8)]
        for op, expected in {"min": [1, 1, 100], "max": [3, 3, 102], "mean": [2, 2, 101]}.items():
            plain, tensor, array = kc.all_reduce(mixed, op)
            assert [plain, tensor.item(), array.item()] == expected
        assert kc.all_reduce(rank + 1, "product") == 6
        assert kc.all_reduce({rank}, "or") == {0, 1, 2}
        assert kc.all_reduce(torch.tensor(rank == 1), "max").item() is True
        assert kc.reduce([rank, torch.tensor(1.0)], dst=2) == ([3, 3] if rank == 2 else None)
        assert kc.reduce_scatter([{"n": rank * each} for each in range(3)]) == {"n": 3 * rank}

    on_three_ranks(check)


def test_any_picklable_value_can_be_sent_and_a_function_combines_in_rank_order(on_three_ranks):
    def check(rank):
        @dataclasses.dataclass
        class Report:
            text: str
            data: object

        def join(a, b):
            return Report(a.text + b.text, np.concatenate([a.data, b.data]))

        joined = kc.all_reduce(Report(str(rank), np.full(rank, rank)), join)
        assert (joined.text, joined.data.tolist()) == ("012", [1, 2, 2])
        assert kc.reduce(str(rank), max, dst=1) == ("2" if rank == 1 else None)

        tied = torch.nn.Parameter(torch.arange(300_000.0))
        first, second, odd = kc.broadcast([tied, tied, np.array(["é"])] if rank == 1 else None, 1)
        assert first is second and first.requires_grad and first.equal(tied) and odd[0] == "é"

        assert kc.all_gather("x" * rank) == ["", "x", "xx"]
        assert kc.gather(None, dst=2) == ([None] * 3 if rank == 2 else None)
        assert kc.scatter(["a", None, 3] if rank == 1 else None, src=1) == ["a", None, 3][rank]
        assert kc.all_to_all([(rank, to) for to in range(3)]) == [(by, rank) for by in range(3)]
        uneven = kc.all_to_all(["x" * 100 * (3 * rank + to) for to in range(3)])
        assert uneven == ["x" * 100 * (3 * by + rank) for by in range(3)]
        assert kc.gather("x" * 100 * rank) == (None if rank else ["", "x" * 100, "x" * 200])
        kc.barrier()

        ends = dist.new_group([0, 2])
        if rank == 0:
            kc.send({"bits": torch.ones(3, dtype=torch.bfloat16)}, 1, group=ends)
        elif rank == 2:
            assert kc.recv(0, group=ends)["bits"].dtype == torch.bfloat16
        else:
            assert "not a member" in error_of(kc.barrier, group=ends)

    on_three_ranks(check)


def test_mistakes_raise_on_every_rank_and_leave_the_group_usable(on_three_ranks):
    def check(rank):
        odd = rank == 2
        for call, expected in [
            (lambda: kc.all_reduce(1, "max" if odd else "sum"), "rank 2 called all_reduce(max)"),
            (lambda: kc.barrier() if odd else kc.broadcast(1), "rank 2 called barrier"),
            (
                lambda: kc.all_reduce({"w": torch.ones(4).to(torch.int32 if odd else torch.float)}),
                "rank 2 has an array of [4] x int32 at value['w']",
            ),
            (lambda: kc.all_gather(threading.Lock() if odd else 1), "cannot pickle"),
            (lambda: kc.all_reduce(1, "median"), "Unknown op 'median'"),
            (lambda: kc.scatter([1, 2]), "one value for each of the 3 ranks, not 2"),
            (lambda: kc.gather(1, dst=3), "There is no rank 3"),
        ]:
            assert expected in error_of(call)
            assert kc.all_reduce(1) == 3

    on_three_ranks(check)
