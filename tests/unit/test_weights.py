"""`send_weights` and `receive_weights` between real processes, on Gloo."""

import copy
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import kubecollective as kc
from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank.interrupts import Interrupts
from kubecollective_worker.rank.weights import gather, transfer, update
from kubecollective_worker.values.exchange import ValueExchange
from tests.runtime.ray_backend.ranks import Ranks, error_of, until
from tests.weights_models import before_message, build, differences, runs

#: A row of one tensor is larger than this.
SMALL = {"bucket_bytes": 4096}


@pytest.fixture(scope="module")
def ranks():
    """Plain processes. Their default process group stands for the link."""
    pool = Ranks({"GLOO_SOCKET_IFNAME": "lo"})
    yield pool
    pool.close()


def send(model, **options):
    return kc.send_weights(model, dist.group.WORLD, **options)


def receive(model, **options):
    return kc.receive_weights(model, dist.group.WORLD, **options)


def wrapped(kind, model):
    """All five ranks call it, because each takes part in making a subgroup. Four are senders."""
    line = DeviceMesh("cpu", [0, 1, 2, 3])
    square = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    columns_and_rows = {"block.0": ColwiseParallel(), "block.1": RowwiseParallel()}
    if dist.get_rank() == 4:
        return None
    if kind == "compiled ddp":
        model.block = torch.compile(model.block, backend="eager")
        ddp = nn.parallel.DistributedDataParallel(model, process_group=line.get_group())
        return torch.compile(ddp, backend="eager")
    if kind == "pipeline":
        state = model.state_dict()
        return {name: state[name] for name in list(state)[dist.get_rank() :: 4]}
    if "tp" in kind:
        parallelize_module(model, line if kind == "tp" else square["tp"], columns_and_rows)
    if kind != "tp":
        mesh = {"fsdp": line, "hsdp": square, "fsdp and tp": square["dp"]}[kind]
        for module in (model.block, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
        model.unshard()  # As after a forward pass: its parameters are now whole, and cast.
    return model


@pytest.mark.parametrize("kind", ["compiled ddp", "fsdp", "hsdp", "tp", "fsdp and tp", "pipeline"])
def test_a_parallel_model_arrives_whole(ranks, kind):
    def share(rank):
        model, own, found = wrapped(kind, build(1)), build(2, tied=False), []
        for options in ({}, SMALL, {"dtype": torch.bfloat16, **SMALL}):
            if rank < 4:
                send(model, **options)
            else:
                receive(own)
                found += differences(own, 1, options.get("dtype"))
                own = build(2, tied=False)
        return found

    assert ranks.run("aaaaa", share, backend="gloo")[4] == []


@pytest.mark.parametrize(
    ("backend", "receivers"), [("gloo", 1), ("gloo", 2), ("gloo", 4), ("ray", 2)]
)
def test_receivers_of_every_kind_get_the_same_version(ranks, backend, receivers):
    """On Gloo, up to two are sent to directly, and more get a broadcast."""

    def share(rank):
        if rank == receivers:  # The sender need not be the link's rank 0.
            return send(build(1), dtype=torch.bfloat16, **SMALL), []
        with torch.inference_mode(rank == 1):
            model = build(2, tied=rank != 2).to(torch.bfloat16 if rank < 3 else torch.float64)
        version = receive(model, staging="cpu" if rank % 2 else None)
        assert runs(model) if rank != 1 else True
        assert kc.weights_version(model) == version
        return version, differences(model, 1, torch.bfloat16)

    results = ranks.run("a" * (receivers + 1), share, backend=backend)
    assert results == [(results[0][0], [])] * (receivers + 1)


def test_tied_weights_travel_once_and_no_message_outgrows_a_bucket(ranks):
    def share(rank):
        sizes, begin = [], transfer.Transfer._begin
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                transfer.Transfer,
                "_begin",
                lambda *args: sizes.append(len(args[1])) or begin(*args),
            )
            receive(build(2)) if rank else send(build(1), **SMALL)
        return sizes

    sent, received = ranks.run("aa", share, backend="gloo")
    model = build(1)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert sent == received
    assert max(sent) <= 4096
    assert size <= sum(sent) < size + 256


def changed(model, **attributes):
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def with_copying_hook(model):
    model.register_state_dict_post_hook(
        lambda module, state, *_: state.update(scale=module.scale.clone())
    )
    return model


def with_dtensor(model, placement):
    mesh = DeviceMesh("cpu", [dist.get_rank()], _init_backend=False)
    tensor = DTensor.from_local(model.ids, mesh, [placement])
    return changed(model, ids=tensor)


MISTAKES = {
    "head.weight: sent as float32[300, 14], but held as float32[301, 14]": (
        lambda _: send(build(1, words=300)),
        receive,
    ),
    "gate.bias: only the receiver has it": (lambda m: send(changed(m, gate=None)), receive),
    "more.weight: only the sender has it": (
        lambda m: send(changed(m, more=nn.Linear(1, 1))),
        receive,
    ),
    "ids: sent as float32[5], but held as int64[5]": (
        lambda m: send(changed(m, ids=torch.zeros(5))),
        receive,
    ),
    "head.weight: only the receiver ties it to embedding.weight": (
        lambda _: send(build(1, tied=False)),
        receive,
    ),
    "dtype must be a floating-point type": (lambda m: send(m, dtype=torch.int8), receive),
    "bucket_bytes must be an integer of at least 4096, not 64": (
        lambda m: send(m, bucket_bytes=64),
        receive,
    ),
    "min_version must be an integer": (lambda m: send(m, min_version="7"), receive),
    "is on the meta device": (lambda m: send(m.to("meta")), receive),
    "ids is sparse": (lambda m: send(changed(m, ids=m.ids.to_sparse())), receive),
    "step is a int": (lambda m: send(m.state_dict() | {"step": 3}), receive),
    "ids is a partial DTensor": (lambda m: send(with_dtensor(m, Partial())), receive),
    "must hold its weights whole": (send, lambda _: receive(with_dtensor(build(2), Replicate()))),
    "gives a copy of scale": (send, lambda m: receive(with_copying_hook(m))),
    "must be a torch.nn.Module, not a OrderedDict": (send, lambda m: receive(m.state_dict())),
    "device string: disk": (send, lambda m: receive(m, staging="disk")),
    "no rank of the link has called kc.receive_weights": (send, send),
    "no rank of the link has called kc.send_weights": (receive, receive),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_on_both_sides_and_changes_nothing(ranks, words):
    sides = MISTAKES[words]

    def share(rank):
        step, model = (send, receive)[rank], build(1 + rank)
        first = step(build(1))
        message = error_of(sides[rank], model)
        assert rank == 0 or (runs(model) and not differences(model, 2))
        assert step(build(1)) == first + 1
        return message

    for message in ranks.run("aa", share, backend="gloo"):
        assert words in message


def test_a_shard_outside_the_link_is_named(ranks):
    def share(rank):
        mesh, link = DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2])
        if rank == 2:
            return error_of(kc.receive_weights, build(2), link)
        model = fully_shard(build(1), mesh=mesh)
        return None if rank else error_of(kc.send_weights, model, link)

    sender, _, receiver = ranks.run("aaa", share, backend="gloo")
    assert sender == receiver
    assert "Remove `ranks`" in sender
    assert "gather_over=ctx.group" in sender
    assert "embedding.weight: they hold 2114 of its 4214 elements" in sender


def gathering(rank, members):
    """Of five ranks, four are senders. Returns the link, or None outside it, and their group."""
    link, senders = dist.new_group([*members, 4]), dist.new_group([0, 1, 2, 3])
    return link if rank in (*members, 4) else None, senders


@pytest.mark.parametrize(
    ("kind", "members"),
    [("fsdp", [0]), ("fsdp and tp", [1, 2]), ("hsdp", [0, 1]), ("pipeline", [3])],
)
def test_shards_outside_the_link_are_gathered(ranks, kind, members):
    def share(rank):
        (link, senders), model = gathering(rank, members), wrapped(kind, build(1))
        versions = []
        for options in ({}, {"dtype": torch.bfloat16, **SMALL}):
            if rank < 4:
                versions.append(kc.send_weights(model, link, gather_over=senders, **options))
            else:
                versions.append(kc.receive_weights(own := build(2, tied=False), link))
                assert differences(own, 1, options.get("dtype")) == []
        return versions

    found = ranks.run("aaaaa", share, backend="gloo")
    assert found == [[found[4][0], found[4][0] + 1]] * 5


@pytest.mark.parametrize(
    ("culprit", "words"),
    [(0, "on the meta device"), (2, "on the meta device"), (4, "only the sender has it")],
)
def test_a_mistake_in_gathering_raises_everywhere_and_leaves_no_message(ranks, culprit, words):
    def share(rank):
        (link, senders), model = gathering(rank, [0]), wrapped("fsdp", build(1))

        def step(model):
            if rank == 4:
                return kc.receive_weights(model, link)
            return kc.send_weights(model, link, gather_over=senders)

        model = build(2) if rank == 4 else model
        wrong = changed(build(2), gate=None) if rank == 4 else build(1).to("meta")
        message = error_of(step, wrong if rank == culprit else model)
        step(model)
        assert rank < 4 or differences(model, 1) == []
        return message

    for message in ranks.run("aaaaa", share, backend="gloo"):
        assert words in message


def test_what_an_aborted_gather_leaves_in_a_buffer_is_not_sent_on(ranks):
    """As on NCCL, the receive ends with neither its data nor an error."""

    def share(rank):
        (link, senders), model = gathering(rank, [0]), wrapped("fsdp", build(1))
        real = gather._Senders.receive

        def lost(self, source, *tensors):
            real(self, source, *map(torch.empty_like, tensors))

        if rank == 4:
            return error_of(kc.receive_weights, model := build(2), link), runs(model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gather._Senders, "receive", lost)
            return error_of(kc.send_weights, model, link, gather_over=senders)

    ranks.form("aaaaa", backend="gloo")
    ranks[4].start(share, 4)
    for message in ranks.each(share, only=range(4)):
        assert "gather_over broke" in message
    ranks[0].kill()  # As the link is ended after a failed call.
    message, can_run = ranks[4].result()
    assert message
    assert not can_run


def test_an_interrupt_waits_until_the_gathering_has_ended(ranks):
    def share(rank):
        (link, senders), model = gathering(rank, [0]), wrapped("fsdp", build(1))
        if rank == 4:
            return [kc.receive_weights(build(2), link)]
        interrupts, hear, versions = Interrupts(), gather._Senders.hear, []

        def work():
            versions.append(kc.send_weights(model, link, gather_over=senders))
            until(lambda: False)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(gather._Senders, "hear", lambda *args: interrupts.end(1) or hear(*args))
            interrupts.run(work, epoch=1)
        return versions

    found = ranks.run("aaaaa", share, backend="gloo")
    assert found == [found[4]] * 5


def test_senders_that_cast_differently_are_refused(ranks):
    def share(rank):
        dtype = torch.float16 if rank else None
        return error_of(receive, build(2)) if rank == 2 else error_of(send, build(1), dtype=dtype)

    (message,) = set(ranks.run("aaa", share, backend="gloo"))
    assert "the senders disagree on scale" in message


def test_a_link_must_be_a_process_group():
    with pytest.raises(TypeError, match=r"from ctx.link\(name\), not 'weights'"):
        kc.send_weights(build(1), "weights")


def step(rank, seed, staging=None, **options):
    """Rank 0 sends. The others keep a model, which is compiled, and report on it."""
    if rank == 0:
        return send(build(seed), **SMALL, **options)
    if not hasattr(sys, "served"):
        sys.served = build(0)
        sys.compiled = torch.compile(sys.served, backend="eager")
        assert runs(sys.compiled)
    failed = bool(error_of(receive, sys.served, staging=staging))
    assert runs(sys.compiled) == runs(sys.served) == runs(copy.deepcopy(sys.served))
    holds = [each for each in range(4) if not differences(sys.served, each)]
    return failed, kc.weights_version(sys.served), holds, runs(sys.served)


@pytest.mark.parametrize("staging", [None, "cpu"])
def test_half_an_update_is_never_used_and_its_version_never_returns(ranks, staging):
    version, received = ranks.run("aa", step, 1, staging, backend="gloo")
    assert received == (False, version, [1], True)

    ranks[0].call(before_message, 20, lambda: os.kill(os.getpid(), signal.SIGKILL))
    ranks[0].start(step, 0, 2)
    left = (True, version, [1], True) if staging else (True, None, [], False)
    assert ranks[1].call(step, 1, 2, staging) == left
    if not staging:
        direct = ranks[1].call(lambda: error_of(sys.served.gate.forward, torch.ones(14)))
        assert f"only a part of version {version + 1}" in direct

    ranks[0].kill()
    found = ranks.run("aa", step, 3, staging, backend="gloo")
    assert found == [version + 2, (False, version + 2, [3], True)]


def test_a_link_that_is_aborted_without_an_error_gives_no_version(ranks):
    """As on NCCL, the last all-gather leaves the rows of the one before in its buffer."""

    def share(rank):
        gathered, all_gather, model = [], ValueExchange._all_gather, build(rank)

        def aborted_at_the_end(*arguments):
            gathered.append(gathered[-1] if len(gathered) == 3 else all_gather(*arguments))
            return gathered[-1]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ValueExchange, "_all_gather", aborted_at_the_end)
            return error_of(receive if rank else send, model), runs(model)

    broke = "the link broke during an update of weights"
    assert ranks.run("aa", share, backend="gloo") == [(broke, True), (broke, False)]


def test_a_new_receiver_catches_up_and_a_minimum_outlives_everyone(ranks):
    version, _ = ranks.run("aa", step, 1, backend="gloo")
    ranks[1].kill()
    assert ranks.run("aa", step, 2, backend="gloo") == [
        version + 1,
        (False, version + 1, [2], True),
    ]

    def at_least(rank, least):
        return receive(build(2)) if rank else send(build(1), min_version=least)

    ranks.each(lambda _: update._highest.clear())
    assert [ranks.each(at_least, least) for least in (0, 50, 7)] == [[1, 1], [50, 50], [51, 51]]


def test_a_forward_of_the_instance_itself_is_put_back(ranks):
    def share(rank):
        model = changed(build(rank), forward=lambda: "own")
        receive(model) if rank else send(model)
        return model(), "forward" in vars(model.gate)

    assert ranks.run("aa", share, backend="gloo")[1] == ("own", False)
