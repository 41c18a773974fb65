"""Calls that send the model of `weights_models` from an FSDP2 `trainer` to a `rollout` role."""

import contextlib
import os
import signal
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import kubecollective as kc
from kubecollective_worker.rank.weights.transfer import Transfer
from tests.weights_models import before_message, build, differences, runs


def prepare(ctx, seed):
    """A call of its own, so that no rank waits on the link while another imports FSDP."""
    if ctx.role == "trainer":
        mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
        ctx.state["shared"] = fully_shard(build(seed).to(ctx.device), mesh=mesh)
    elif "shared" not in ctx.state:
        ctx.state["shared"] = build(0).to(ctx.device)


def share(group, link, seed, dtype=torch.bfloat16, staging=None, gather=False):
    """Returns the version that every rank has returned. To `gather`, only rank 0 uses the link."""

    def send(ctx):
        own = None if gather and ctx.rank else ctx.link(link)
        options = {
            "dtype": dtype,
            "bucket_bytes": 8192,
            "gather_over": ctx.group if gather else None,
        }
        return kc.send_weights(ctx.state["shared"], own, **options)

    def receive(ctx):
        return kc.receive_weights(ctx.state["shared"], ctx.link(link), staging=staging)

    group.together({"trainer": prepare, "rollout": prepare}, seed, timeout=120)
    found = group.together({"trainer": send, "rollout": receive}, timeout=120)
    (version,) = {*found["trainer"], *found["rollout"]}
    return version


def served(group, seed, dtype=torch.bfloat16):
    """Of rollout rank 0: its version, whether it has that seed's weights, and if it runs."""

    def describe(ctx):
        model = ctx.state["shared"]
        return kc.weights_version(model), not differences(model, seed, dtype), runs(model)

    return group.role("rollout").run(describe, timeout=120)[0]


def kill_in_update(group, role, rank, link, seed, **options):
    """The rank dies when some of its messages have arrived, and most have not."""

    def die():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        os.kill(os.getpid(), signal.SIGKILL)

    group.role(role).rank(rank).run(lambda _: before_message(4, die), timeout=120)
    with _failing_for_a_death(group, role):
        share(group, link, seed, **options)


def kill_in_message(group, link, broadcast):
    """Rollout rank 0 dies when it has the start of a message that no socket's buffer holds."""

    def update(ctx):
        original, receives = Transfer._begin, ctx.role == "rollout"

        def begin(transfer, data, sender, only_to):
            works = original(transfer, data, sender, None if broadcast else only_to)
            while receives and ctx.rank == 0:
                if data[:4].any():
                    os.kill(os.getpid(), signal.SIGKILL)
            return works

        model = torch.nn.Embedding.from_pretrained(torch.full((4096, 4096), float(not receives)))
        with mock.patch.object(Transfer, "_begin", begin):
            if receives:
                kc.receive_weights(model, ctx.link(link))
            elif ctx.rank == 0:
                kc.send_weights(model, ctx.link(link), bucket_bytes=64 << 20)

    with _failing_for_a_death(group, "rollout"):
        group.together({"trainer": update, "rollout": update}, timeout=120)


@contextlib.contextmanager
def _failing_for_a_death(group, role):
    try:
        yield
    except kc.GroupReformed:
        return
    except kc.RankError:  # A peer's error came first, so the next call is told.
        with contextlib.suppress(kc.GroupReformed):
            group.role(role).run(lambda _: None, timeout=120)
        return
    raise AssertionError("the update has succeeded")
