"""A DDP trainer sends its weights to the rollout ranks after each step.

    kubectl apply -f examples/links/group.yaml && python examples/links/loop.py

Delete a rollout pod while it runs. The trainer keeps its processes and its model.
"""

import kubecollective as kc


def new_model():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def start_training(ctx):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(new_model())
    ctx.state.update(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01), steps=0)


def train(ctx):
    import torch

    inputs, optimizer = torch.randn(32, 8), ctx.state["optimizer"]
    optimizer.zero_grad()
    (ctx.state["model"](inputs) - inputs.sum(dim=1, keepdim=True)).square().mean().backward()
    optimizer.step()
    ctx.state["steps"] += 1


def share_weights(ctx):
    """Both sides of the broadcast. The trainer's rank 0 is rank 0 of the link."""
    import torch.distributed as dist

    if ctx.role == "rollout" and "model" not in ctx.state:
        ctx.state["model"] = new_model()
    if ctx.role == "rollout" or ctx.rank == 0:
        link = ctx.link("weights")
        for parameter in ctx.state["model"].parameters():
            dist.broadcast(parameter.data, group_src=0, group=link)
    return b"".join(p.detach().numpy().tobytes() for p in ctx.state["model"].parameters())


def synchronize(group, attempts=5):
    """Send the weights, with retries: repeating is safe, and it sets up a new rollout rank too."""
    for attempt in range(1, attempts + 1):
        try:
            return group.together({"trainer": share_weights, "rollout": share_weights})
        except kc.Error as error:
            if attempt == attempts:
                raise
            print(f"again, because {str(error).splitlines()[0]}")
    raise ValueError("attempts must be at least 1")


def loop(group, steps, after_step=print):
    trainer = group.role("trainer")
    trainer.run(start_training)
    for step in range(1, steps + 1):
        trainer.run(train)
        weights = synchronize(group)
        after_step(step)
    return weights["trainer"], weights["rollout"]


if __name__ == "__main__":
    with kc.connect("rl") as group:
        trained, served = loop(group, steps=1000)
    print("the same weights everywhere:", len({*trained, *served}) == 1)
