"""Calls for groups with the roles and the link of examples/links."""

import yaml

from hack import paths

EXAMPLE = paths.ROOT / "examples/links"
SPEC = yaml.safe_load((EXAMPLE / "group.yaml").read_text())["spec"]


def identify(client, role):
    """Each rank's pid and epoch."""
    return client.role(role).run(lambda ctx: (__import__("os").getpid(), ctx.epoch), timeout=60)


def broadcaster():
    """For `together`: trainer rank 0 sends a value, and each rollout rank returns it."""

    def send(ctx, value):
        import torch

        if ctx.rank == 0:
            torch.distributed.broadcast(
                torch.tensor([value]), group_src=0, group=ctx.link("weights")
            )

    def receive(ctx, _):
        import torch

        value = torch.tensor([-1])
        torch.distributed.broadcast(value, group_src=0, group=ctx.link("weights"))
        return value.item()

    return {"trainer": send, "rollout": receive}
