"""A small model with every kind of tensor, whose values any process can work out from a seed."""

import torch
from torch import nn


class Model(nn.Module):
    """Its sizes divide unevenly among two or four ranks, and some shards of `gate` are empty."""

    def __init__(self, tied=True, words=301):
        super().__init__()
        self.embedding = nn.Embedding(words, 14)
        self.block = nn.Sequential(nn.Linear(14, 1101), nn.Linear(1101, 14))
        self.gate = nn.Linear(14, 1)
        self.norm = nn.BatchNorm1d(14)
        self.head = nn.Linear(14, words, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.register_buffer("ids", torch.randint(2**40, (5,)))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("scale", torch.rand(()))
        self.register_buffer("transposed", torch.rand(90, 40).T)
        self.register_buffer("nothing", torch.empty(0, 3))

    def forward(self, tokens):
        hidden = self.block(self.embedding(tokens))
        return self.head(self.norm(hidden * self.gate(hidden)))


def build(seed, **options):
    torch.manual_seed(seed)
    return Model(**options).eval()


def differences(model, seed, sent_as=None):
    """The names of the tensors that are not exactly those of `build(seed)`, after such a cast."""
    found = model.state_dict()
    return [
        name
        for name, tensor in build(seed).state_dict().items()
        if not torch.equal(
            found[name].cpu(),
            tensor.to(sent_as if tensor.is_floating_point() else None).to(found[name].dtype),
        )
    ]


def runs(model):
    """False if it refuses to, for holding half an update."""
    try:
        model(torch.arange(4, device=next(model.parameters()).device))
    except RuntimeError as error:
        if "holds only a part of version" not in str(error):
            raise
        return False
    return True


def before_message(number, action):
    """Have this process run `action` once, just before it begins that message of an update."""
    from kubecollective_worker.rank.weights.transfer import Transfer

    begin, begun = Transfer._begin, []

    def counting(*arguments):
        begun.append(None)
        if len(begun) == number:
            Transfer._begin = begin
            action()
        return begin(*arguments)

    Transfer._begin = counting
