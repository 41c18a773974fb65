"""Calls that send the model of `weights_models` from an FSDP2 `trainer` to a `rollout` role."""

import contextlib
import os
import signal

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import kubecollective as kc
from tests.weights_models import before_message, build, differences, runs


def prepare(ctx, seed):
    """A call of its own, so that no rank waits on the link while another imports FSDP."""
    if ctx.role == "trainer":
        mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
        ctx.state["model"] = fully_shard(build(seed).to(ctx.device), mesh=mesh)
    elif "model" not in ctx.state:
        ctx.state["model"] = build(0).to(ctx.device)


def share(group, link, seed, dtype=torch.bfloat16, staging=None):
    """Returns the version, which every rank has returned."""

    def send(ctx):
        return kc.send_weights(ctx.state["model"], ctx.link(link), dtype=dtype, bucket_bytes=8192)

    def receive(ctx):
        return kc.receive_weights(ctx.state["model"], ctx.link(link), staging=staging)

    group.together({"trainer": prepare, "rollout": prepare}, seed, timeout=120)
    found = group.together({"trainer": send, "rollout": receive}, timeout=120)
    (version,) = {*found["trainer"], *found["rollout"]}
    return version


def served(group, seed, dtype=torch.bfloat16):
    """Of the only rollout rank: its version, whether it has that seed's weights, and if it runs."""

    def describe(ctx):
        model = ctx.state["model"]
        return kc.weights_version(model), not differences(model, seed, dtype), runs(model)

    return group.role("rollout").run(describe, timeout=120)[0]


def kill_in_update(group, role, rank, link, seed):
    """The rank dies when some of its messages have arrived, and most have not."""

    def die():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        os.kill(os.getpid(), signal.SIGKILL)

    group.role(role).rank(rank).run(lambda _: before_message(4, die), timeout=120)
    try:
        share(group, link, seed)
    except kc.GroupReformed:
        return
    except kc.RankError:  # A peer's error came first, so the next call is told.
        with contextlib.suppress(kc.GroupReformed):
            group.role(role).run(lambda _: None, timeout=120)
        return
    raise AssertionError("the update has succeeded")
