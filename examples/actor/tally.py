"""An actor class: each rank holds one instance for as long as its process lives."""

import torch
import torch.distributed as dist


class Tally:
    """Each rank adds up its share of the numbers, and any client can ask for the total."""

    def __init__(self, ctx):
        self.ctx = ctx
        self.subtotal = 0

    def on_formed(self, ctx):
        """Runs each time the role forms. Build a DDP model or the like here."""
        print(f"rank {ctx.rank} of {ctx.world_size} is in epoch {ctx.epoch}")

    def add(self, numbers):
        self.subtotal += sum(numbers[self.ctx.rank :: self.ctx.world_size])
        return self.subtotal

    def total(self):
        total = torch.tensor(self.subtotal, device=self.ctx.device)
        dist.all_reduce(total)
        return total.item()
