"""A user's script on another Python than its group. `other_python.py` runs it."""

import collections
import contextlib
import dataclasses
import enum
import functools
import math
import os.path
import pathlib
import typing

import own

import kubecollective as kc
from kubecollective.notebook import cells

SCALE = 10


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2

    def other(self):
        return Mode(3 - self.value)


class Shape(typing.NamedTuple):
    rows: int
    columns: int = 2

    def size(self):
        return self.rows * self.columns


@typing.runtime_checkable
class Sized(typing.Protocol):
    def size(self) -> int: ...


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, order=True)
class Base:
    steps: int
    LIMIT: "typing.ClassVar[int]" = 100


@dataclasses.dataclass(frozen=True)
class Config(Base):
    mode: Mode = Mode.FAST
    shapes: list[Shape] = dataclasses.field(default_factory=lambda: [Shape(1)])
    folder: pathlib.Path = dataclasses.field(default=pathlib.Path("runs"), kw_only=True)

    def __post_init__(self):
        if self.steps > self.LIMIT:
            raise TooLong(self.steps)


class TooLong(ValueError):
    def __str__(self):
        return f"{super().__str__()} steps"


@contextlib.contextmanager
def raises(kind, *parts):
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(part in str(error) for part in parts), error
        caught.append(error)
    assert caught, f"no {kind}"


def plus_one(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1

    return wrapper


@plus_one
def factorial(n):
    return math.prod(each for each in range(1, n + 1)) - 1


async def step(ctx, x, *, name=os.path.basename("a/b")):  # noqa: B008
    import torch

    value = torch.tensor(x * SCALE)
    torch.distributed.all_reduce(value)
    return value.item() // ctx.world_size, factorial(4), name


def longer(ctx, config, steps):
    shapes = [*config.shapes, Shape(config.shapes[0].size())._replace(columns=5)]
    changed = dataclasses.replace(config, steps=steps, mode=config.mode.other(), shapes=shapes)
    return changed, repr(Base(1)), Base(1) < Base(2), Config(1) == Config(1), Pair(1, 2)


def described(ctx, limit: int | None = None, base: typing.Optional["Base"] = None):
    return typing.get_type_hints(Shape), isinstance(Shape(1), Sized), isinstance(1, Sized)


def made_on_the_rank(ctx, source):
    variables = {}
    exec(source, variables)
    return variables["make"]()


group = kc.connect()
one = group.rank(0)

# The first call is submitted before the group's Python is known, and keeps its arguments.
numbers = [1]
future = one.submit(lambda ctx, values: sum(values), numbers)
numbers.append(2)
assert future.result() == 1

assert one.run(own.double, 4) == 8
assert set(group.run(step, 3)) == {(30, 24, "b")}
assert group.together({"worker": lambda ctx: ctx.rank})["worker"][:2] == [0, 1]
group.on_formed(lambda ctx, n: ctx.state.update(formed=n * SCALE), 2)
group.on_formed(None)
assert set(group.run(lambda ctx: ctx.state.pop("formed"))) == {20}
assert one.debug(lambda ctx: SCALE) == 10
assert len(set(group.call("total"))) == 1
assert [one.run(f) for f in (lambda ctx: "é", lambda ctx: SCALE)] == ["é", 10]
assert [one.run(f) for f in [lambda ctx, i=i: i + SCALE for i in range(2)]] == [10, 11]

for _ in range(2):
    expected = Config(7, Mode.EXACT, [Shape(1), Shape(2, 5)])
    assert one.run(longer, Config(1), 7) == (expected, "Base(steps=1)", True, True, Pair(1, 2))
assert one.run(described) == ({"rows": int, "columns": int}, True, False)
with raises(kc.RankError, "TooLong: 101 steps") as caught:
    one.run(longer, Config(1), 101)
assert type(caught[0].__cause__) is TooLong
assert one.run(lambda ctx, x: lambda y: x + y, 1)(2) == 3

# What has no source is refused by name, in both directions.
with raises(kc.CallRefused, "the source of <lambda> (<string>, line 1)", "into a module"):
    group.run(eval("lambda ctx: 1"))
with raises(kc.CallRefused, "the source of <lambda>"):
    group.submit(print, eval("lambda: 1")).result()
with raises(kc.RankError, "the call ran, but its result holds a function", "<lambda>"):
    one.run(made_on_the_rank, "make = lambda: lambda: 1")
with raises(kc.RankError, "ValueError: <function") as caught:
    one.run(made_on_the_rank, "def make(): raise ValueError(lambda: 1)")
assert caught[0].__cause__ is None

values = cells.run(group._queue(), "import own\nown.double(ctx, ctx.rank)", 1, ranks=[(1, 1)])
assert values == {1: "2"}
print("all checks have passed")
