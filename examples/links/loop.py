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


def send(ctx):
    """Only rank 0 is in the link, because it has the whole model. For FSDP2, see gather_over."""
    return kc.send_weights(ctx.state["model"], ctx.link("weights")) if ctx.rank == 0 else None


def receive(ctx):
    if "model" not in ctx.state:
        ctx.state["model"] = new_model()
    return kc.receive_weights(ctx.state["model"], ctx.link("weights"))


def predict(ctx):
    import torch

    with torch.no_grad():
        return ctx.state["model"](torch.ones(8)).item()


def synchronize(group, attempts=5):
    """Send the weights and return their version. A retry is safe, and sets up a new rank too."""
    for attempt in range(1, attempts + 1):
        try:
            return group.together({"trainer": send, "rollout": receive})["trainer"][0]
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
        version = synchronize(group)
        after_step(step)
    print(f"the rollout ranks have version {version}")
    return trainer.run(predict), group.role("rollout").run(predict)


if __name__ == "__main__":
    with kc.connect("rl") as group:
        trained, served = loop(group, steps=1000)
    print("the same prediction everywhere:", len({*trained, *served}) == 1)
