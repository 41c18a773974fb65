"""`kc.State` in one process, outside any group: its loops, its batches, and what it can hold."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.optim import ZeroRedundancyOptimizer

import kubecollective as kc
from kubecollective_worker.rank.state import fingerprints
from kubecollective_worker.rank.state.batches import Batches, Order
from kubecollective_worker.rank.state.pace import Pace


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def test_outside_a_group_it_is_a_plain_loop_that_a_later_one_goes_on_from():
    state = kc.State(box=Box())
    assert (list(state.steps(3)), list(state.steps(5)), state.step) == ([0, 1, 2], [3, 4], 5)
    left = state.steps()
    assert next(left) == 5 and list(state.steps(7)) == [5, 6]


def test_it_restores_before_a_zip_makes_the_iterator_of_a_loader(tmp_path):
    class Loader(Box):
        def __iter__(self):
            return iter(range(self.value, 10))

    kc.State(data=Loader(7), checkpoints=tmp_path).save()
    state = kc.State(data=(data := Loader(0)), checkpoints=tmp_path)
    assert list(zip(state.steps(2), data, strict=False)) == [(0, 7), (1, 8)]


def test_any_state_dict_comes_back_as_it_was(tmp_path):
    tied, base = torch.rand(3), torch.arange(24.0).view(4, 6)
    tensors = [
        torch.rand(5).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 3),
        base.t(),
        base[1, 1:],
        torch.ones(1).expand(4),
        torch.rand(2, dtype=torch.complex64),
        torch.eye(3).to_sparse(),
    ]
    plain = {1: "int", "1": {}, "a.b": (None, {2, 3}), "ordered": OrderedDict(z=1, a=2)}
    value = {"tensors": tensors, "plain": plain, 1: tied, "1": tied + 1, "tied": tied.detach()}
    saved = kc.State(box=Box(value), bare=Box(tied * 2), checkpoints=tmp_path)
    for _ in saved.steps(2):
        saved.save()
    box, bare = Box(), Box(torch.zeros(7))
    assert list(kc.State(box=box, bare=bare, checkpoints=tmp_path).steps(3)) == [2]
    assert box.value.pop("plain") == value.pop("plain") and box.value["tied"] is box.value[1]
    torch.testing.assert_close([box.value, bare.value], [value, tied * 2], rtol=0, atol=0)


def test_every_random_generator_goes_on_where_it_was(tmp_path):
    def draws(steps):
        own = torch.Generator().manual_seed(random.getrandbits(32))
        state, drawn = kc.State(own=own, checkpoints=tmp_path), []
        for step in state.steps(steps):
            numbers = torch.rand(1), torch.rand(1, generator=own)
            drawn.append((random.random(), np.random.rand(), *map(float, numbers)))
            if step == 1:
                state.save()
        return drawn

    assert draws(4)[2:] == draws(4)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 30), st.integers(1, 12), st.randoms())
def test_each_step_has_the_same_samples_at_any_size_and_each_sample_once(samples, size, chance):
    order, seen = Order(samples, size, shuffle=True, seed=0, drop_last=False), []
    for step in range(2 * order.steps_per_epoch):
        ranks = chance.randint(1, 5)
        shares = [Batches(range(samples), order, {}).get(step, r, ranks) for r in range(ranks)]
        whole, _ = Batches(range(samples), order, {}).get(step, 0, 1)
        assert sorted(torch.cat([batch for batch, _ in shares]).tolist()) == sorted(whole.tolist())
        mean = sum(scale * batch.float().mean() for batch, scale in shares if len(batch)) / ranks
        assert mean == pytest.approx(whole.float().mean())
        seen += whole.tolist()
    assert sorted(seen[:samples]) == sorted(seen[samples:]) == list(range(samples))
    assert samples < 8 or seen[:samples] != seen[samples:]


class Noisy:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(1) + random.random()


def test_a_workers_random_numbers_depend_only_on_the_step():
    order = Order(8, 2, shuffle=True, seed=0, drop_last=False)
    first, later = (Batches(Noisy(), order, {"num_workers": 1}) for _ in range(2))
    batches = [first.get(step, 0, 1)[0] for step in range(3)]
    assert torch.equal(later.get(2, 0, 1)[0], batches[2])


def test_batches_is_a_loop_by_itself_and_draws_no_global_random_number():
    state, before = kc.State(), torch.get_rng_state()
    batches = state.batches(range(5), global_batch=2, epochs=2, shuffle=False, collate_fn=list)
    assert list(batches) == [[0, 1], [2, 3], [4]] * 2 and state.step == 6
    assert torch.equal(torch.get_rng_state(), before)


def two_batches_in_a_step(state):
    batches = state.batches(range(9), 1)
    return [(next(batches), next(batches)) for _ in state.steps(1)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: kc.State(data=torch.utils.data.DataLoader([])), "Use state.batches"),
        (lambda _: kc.State(step=3), "step is a int, with no state_dict"),
        (lambda _: kc.State(checkpoints="s3://bucket"), "Mount the storage"),
        (lambda _: kc.State(checkpoints=print), "a folder or a kc.Checkpoints"),
        (lambda state: state.save(), "a folder as `checkpoints`"),
        (lambda state: state.steps(-1), "not a number of steps"),
        (lambda state: state.batches(iter([]), 2), "a length and indexes"),
        (lambda state: state.batches([1], 0), "at least 1"),
        (lambda state: state.batches([1], 2, drop_last=True), "makes no batch"),
        (lambda state: state.batches([1], 1, batch_size=1), "takes no batch_size"),
        (lambda state: [list(state.batches([1], 1)) for _ in "ab"], "all epochs to one call"),
        (two_batches_in_a_step, "one batch for each step"),
        (lambda s: list(zip(s.batches([1], 1), s.steps(1), strict=False)), "state.steps first"),
        (lambda _: kc.State(optimizer=object.__new__(ZeroRedundancyOptimizer)), "Use FSDP2"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake(kc.State())


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    with pytest.raises(TypeError, match="the state_dict of 'box' cannot be pickled"):
        kc.State(box=Box(lambda: 0), checkpoints=tmp_path).save()
    kc.State(box=Box(1), checkpoints=tmp_path).save()
    with pytest.raises(ValueError, match="has no other:outline"):
        next(kc.State(other=Box(), checkpoints=tmp_path).steps())


@pytest.mark.parametrize("length", [1, 7, 1021, 40_000])
def test_fingerprints_tell_apart_what_a_plain_sum_would_not(length):
    tensor = torch.arange(1.0, length + 2)
    others = [tensor.roll(1), tensor.roll(min(2048, length)), -tensor, tensor.flip(0)]
    unaligned = torch.cat([tensor[:1], tensor])[1:]
    first, same, *rest = fingerprints.of_tensors(
        dict(enumerate([tensor, unaligned, *others]))
    ).values()
    assert first == same and first not in rest


def simulate(step, blocking, hidden, lasting, pause_at=None):
    """The share of the time that goes into snapshots, and how many steps there are for each."""
    pace, chance, lost, steps, taken, ends_in = Pace(), random.Random(0), 0.0, 0, 0, None
    extra = 0.0
    for poll in range(3000):
        count = pace.steps_between_polls
        seconds = count * step * chance.uniform(0.98, 1.02) + extra
        seconds += 600 * (poll == pause_at)
        steps, lost, extra = steps + count, lost + extra + 0.0003, 0.0
        pace.polled(count, seconds, 0.0003)
        if ends_in is not None and (ends_in := ends_in - seconds) <= 0:
            pace.snapshot_ended(blocking, lasting)
            ends_in = None
        if pace.is_due:
            pace.snapshot_began()
            taken, ends_in, extra = taken + 1, lasting, blocking + hidden
    return lost / (steps * step), steps / taken


@pytest.mark.parametrize("step", [0.001, 0.1, 2])
@pytest.mark.parametrize(("blocking", "hidden"), [(0.05, 0), (0.01, 0.3)])
def test_snapshots_are_as_frequent_as_three_percent_allows(step, blocking, hidden):
    share, _ = simulate(step, blocking, hidden, lasting=0.5)
    assert 0.01 < share < 0.03


def test_a_cheap_snapshot_is_taken_at_nearly_every_step_even_after_a_pause_beside_one():
    _, steps = simulate(step=2, blocking=0.005, hidden=0, lasting=1, pause_at=1)
    assert steps < 1.3
