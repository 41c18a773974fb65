"""Seeded random calls give what Gloo gives, for every way of spreading 1 to 6 ranks over pods."""

import hashlib
import math
import random

import pytest
import torch
import torch.distributed as dist

from kubecollective_worker.ray_backend.agreement import header
from kubecollective_worker.ray_backend.gloo_mesh import FRAME_BYTES
from tests.runtime.ray_backend.ranks import cut_into

LAYOUTS = ["a", "aa", "aaa", "aaaa", "aaaaa", "ab", "aabb", "abca", "abbcb", "abcde"]
LAYOUTS += ["aaabb", "abcabc", "AB", "AABB", "ABBCB"]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KINDS = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all_single",
    "send",
]
# Empty, tiny, either side of the one-barrier limit, and several chunks with a ragged end.
SHAPES = [(0,), (), (1,), (7,), (3, 5), (2, 3, 4), (65536,), (65537,), (311, 1013)]
# Between pods: ragged pieces, which several ranks carry, and pieces that hold several parts.
PIECE_BYTES = [100_032, 300_032, 1 << 20]


def random_case(seed, size):
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    complexes = [torch.complex64] if kind in ("all_reduce", "broadcast", "all_gather") else []
    dtype = rng.choice([*INTEGERS, *FLOATS, *complexes, torch.bool])
    if dtype in INTEGERS:
        ops = ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
    elif dtype in FLOATS:
        ops = ["SUM", "PRODUCT", "MIN", "MAX", "AVG"]
    else:
        ops = ["SUM"] if dtype.is_complex else ["MIN", "MAX", "BAND", "BOR"]
    return {
        "kind": kind,
        "dtype": dtype,
        "op": rng.choice(ops),
        "shape": rng.choice(SHAPES),
        "root": rng.randrange(size),
        "rows": [[rng.randrange(3) for _ in range(size)] for _ in range(size)],
        "strides": rng.choice(["dense", "dense", "gaps", "transposed"]),
        "async_op": rng.random() < 0.3,
        "piece_bytes": rng.choice(PIECE_BYTES),
    }


def perform(case, seed, group, strides):
    rank, size, root = dist.get_rank(), dist.get_world_size(), case["root"]
    generator = torch.Generator().manual_seed(seed * 10 + rank)

    def new(shape=case["shape"]):
        # Small whole numbers, so that the order of operations cannot change the result.
        values = torch.randint(0, 3, (math.prod(shape),), generator=generator, dtype=torch.uint8)
        tensor = values.reshape(shape).to(case["dtype"])
        if strides == "gaps":
            return torch.stack([tensor, tensor], dim=-1)[..., 0]
        if strides == "transposed" and tensor.dim() > 1:
            return tensor.transpose(0, 1).contiguous().transpose(0, 1)
        return tensor

    def call(function, *args, **kwargs):
        work = function(*args, group=group, async_op=case["async_op"], **kwargs)
        if work:
            work.wait()

    op, kind, mine = getattr(dist.ReduceOp, case["op"]), case["kind"], new()
    if kind == "all_reduce":
        call(dist.all_reduce, mine, op)
    elif kind == "reduce":
        call(dist.reduce, mine, root, op)
        return [mine] if rank == root else []
    elif kind == "broadcast":
        call(dist.broadcast, mine, root)
    elif kind in ("all_gather", "gather"):
        parts = [new() for _ in range(size)]
        if kind == "all_gather":
            call(dist.all_gather, parts, mine)
        else:
            call(dist.gather, mine, parts if rank == root else None, root)
        return parts
    elif kind == "scatter":
        call(dist.scatter, mine, [new() for _ in range(size)] if rank == root else None, root)
    elif kind == "reduce_scatter":
        call(dist.reduce_scatter, mine, [new() for _ in range(size)], op)
    elif kind.endswith("_single") and kind != "all_to_all_single":
        part, whole = new((1, *case["shape"])), new((size, *case["shape"]))
        if kind == "all_gather_single":
            call(dist.all_gather_single, whole, part)
        else:
            call(dist.reduce_scatter_single, part, whole, op)
        return [whole, part]
    elif kind == "all_to_all_single":
        sent, received = case["rows"][rank], [row[rank] for row in case["rows"]]
        mine = new((sum(received), *case["shape"]))
        call(dist.all_to_all_single, mine, new((sum(sent), *case["shape"])), received, sent)
    elif size > 1:
        step = 1 + root % (size - 1)
        sending = dist.isend(new(), (rank + step) % size, group, tag=seed)
        dist.recv(mine, (rank - step) % size, group, tag=seed)
        sending.wait()
    return [mine]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_calls_give_what_gloo_gives(ranks, layout):
    def compare(rank, seeds):
        gloo = dist.new_group(backend="gloo")
        for seed in seeds:
            case = random_case(seed, len(layout))
            # Gloo gets dense tensors: it mishandles some strides, and refuses others.
            expected = perform(case, seed, gloo, "dense")
            cut_into(case["piece_bytes"])
            actual = perform(case, seed, None, case["strides"])
            rounding = {} if case["op"] == "AVG" else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(actual, expected, msg=f"{seed}: {case}", **rounding)

    first = 1000 * LAYOUTS.index(layout)
    ranks.run(layout, compare, range(first, first + 10 * len(KINDS)))


@pytest.mark.parametrize("layout", ["aaa", "abca", "abbcb", "aabb", "abcabc"])
def test_every_rank_gets_the_same_bits_run_after_run_on_either_transport(ranks, layout):
    def digests(rank):
        found = []
        for count in (1000, 400_001, 4_500_001):
            every = [
                torch.randn(count, generator=torch.Generator().manual_seed(each))
                for each in range(len(layout))
            ]
            tensor = every[rank].clone()
            dist.all_reduce(tensor)
            torch.testing.assert_close(tensor, sum(every))
            found.append(hashlib.sha256(tensor.numpy()).hexdigest())
        return tuple(found)

    runs = [ranks.run(each, digests) for each in (layout, layout, layout.upper())]
    assert len({found for run in runs for found in run}) == 1


@pytest.mark.parametrize("layout", ["aaa", "aba", "abc", "ABA"])
def test_uneven_in_place_sparse_and_inference_tensors_give_the_right_values(ranks, layout):
    def check(rank):
        parts = [torch.empty(each * 50_000) for each in range(3)]
        dist.all_gather(parts, torch.full((rank * 50_000,), float(rank)))
        assert [part.sum() for part in parts] == [0, 50_000, 200_000]

        mine = torch.empty(rank * 50_000)
        dist.reduce_scatter(mine, parts)
        assert mine.sum() == 3 * rank * rank * 50_000

        in_place = torch.arange(3.0).repeat_interleave(200_000) + 10 * rank
        dist.all_to_all_single(in_place, in_place)
        assert in_place.equal(torch.arange(3.0).repeat_interleave(200_000) * 10 + rank)

        cut_into(100_032)
        same = torch.arange(200_000.0)
        dist.reduce_scatter(same, [same] * 3)
        assert same.equal(3 * torch.arange(200_000.0))

        whole = torch.arange(600_064.0)
        dist.reduce_scatter_single(shifted := whole[64:200_064], whole[:600_000])
        assert shifted.equal(3 * torch.arange(600_000.0).chunk(3)[rank])

        mine = torch.full((200_000,), float(rank))
        gathered = [mine, mine.clone(), mine.clone()] if rank == 1 else None
        dist.gather(mine, gathered, 1)
        assert rank != 1 or [each.unique().item() for each in gathered] == [0, 1, 2]

        mine = torch.full((200_000,), 7.0)
        dist.scatter(mine, [mine, mine + 1, mine + 2] if rank == 1 else None, 1)
        assert mine.unique().item() == 7 + rank

        rotated = [torch.full((200_000,), 10.0 * rank + each) for each in range(3)]
        dist.all_to_all(rotated, rotated[1:] + rotated[:1])
        assert [each.unique().item() for each in rotated] == [
            10 * each + (rank + 1) % 3 for each in range(3)
        ]

        sparse = torch.eye(4)[rank].to_sparse() * 2
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [2, 2, 2, 0]

        with torch.inference_mode():
            inferred = torch.ones(3, 2).t()
            dist.all_reduce(inferred, async_op=True).wait()
        weight = torch.nn.Parameter(torch.ones(2))
        dist.group.WORLD.allreduce(weight).wait()
        assert inferred.sum() == 18 and weight.tolist() == [3, 3]

        source = torch.ones(200_000)
        dist.reduce(source, 1)
        assert source.sum() == (600_000 if rank == 1 else 200_000)

    ranks.run(layout, check)


@pytest.mark.parametrize("layout", ["aab", "AAB"])
def test_messages_of_every_size_keep_their_order_and_need_no_receive_yet(ranks, layout):
    counts = [0, 1, 16_384, 16_385, 524_288, 524_289, 1_500_001, 3]

    def send(rank):
        for count in counts:
            dist.send(torch.arange(count, dtype=torch.int32) + rank, 2)

    def receive(rank):
        for source in (1, 0):
            for count in counts:
                dist.recv(received := torch.empty(count, dtype=torch.int32), source)
                assert received.equal(torch.arange(count, dtype=torch.int32) + source)

    ranks.form(layout)
    ranks.each(send, only=[0, 1])
    ranks.each(receive, only=[2])


@pytest.mark.parametrize("layout", ["ab", "abc"])
def test_an_agreement_that_is_larger_than_a_frame_arrives_whole(ranks, layout):
    def gather(rank):
        collectives = dist.group.WORLD._components.collectives
        for size in (FRAME_BYTES // 2, *range(FRAME_BYTES - 400, FRAME_BYTES, 23), 3 << 20):
            values = [bytes([each + 1]) * (size if each else 5) for each in range(len(layout))]
            assert collectives.all_gather_object(header("test"), values[rank]) == values

    ranks.run(layout, gather)
