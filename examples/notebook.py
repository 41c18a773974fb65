# %% [markdown]
# Fit a line with DistributedDataParallel, one cell at a time. Run this file with Python, or open it
# as a notebook. This machine needs a kubeconfig and `kubecollective`, but no torch and no Ray.

# %% Make a group. If it exists already, this only connects to it.
import kubecollective as kc

group = kc.create("notebook", {"workers": [{"replicas": 2}]})


# %% Build the model once. It stays in ctx.state, also after this process has ended.
def build(ctx):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(ctx.device))
    ctx.state["model"] = model
    ctx.state["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1)
    ctx.state["data"] = torch.Generator().manual_seed(ctx.rank)
    print(f"ready on {ctx.device}")


group.run(build)


# %% Train. Each rank sees other data, and all learn y = 3x + 1.
def train(ctx, steps):
    import torch

    model, optimizer = ctx.state["model"], ctx.state["optimizer"]
    for _ in range(steps):
        x = torch.randn(32, 1, generator=ctx.state["data"]).to(ctx.device)
        loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


for _ in range(3):
    print("losses:", group.run(train, steps=20, timeout=60))

# %% An exception fails only that call. The model stays in ctx.state.
try:
    group.run(lambda ctx: ctx.state["modle"])
except kc.RankError as error:
    print(error.message)

# %% Look at one rank.
slope, offset = group.rank(0).run(lambda ctx: [p.item() for p in ctx.state["model"].parameters()])
print(f"y = {slope:.2f}x + {offset:.2f}")

# %% Delete the group and its pods.
group.delete()
