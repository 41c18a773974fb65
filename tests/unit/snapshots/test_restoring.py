"""`kc.State` on several ranks, with real stores."""

import os
import random
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

import kubecollective as kc
from kubecollective_worker.contracts.ranks import Address
from kubecollective_worker.contracts.snapshots import Stop
from kubecollective_worker.host import loop_notes, rundir
from kubecollective_worker.rank.state.restore import Stored
from tests import snapshot_job
from tests.unit.snapshots.pods import Failed


def training(kind, steps, **options):
    return lambda rank, store: snapshot_job.train(kind, steps, **options)


def counting(steps, size=4096, **options):
    """Each rank adds its number to its own tensor. Returns the first step, and the values."""

    def script(rank, store):
        own = torch.nn.Module()
        own.register_buffer("total", torch.zeros(size))
        state, first = kc.State(own=own, **options), None
        for step in state.steps(steps):
            first = step if first is None else first
            own.total += rank + 1
        return first, own.total.unique().tolist()

    return script


def damage(rank):
    def flip_a_bit(store):
        for part in store.memory.parts():
            if part.id.rank == rank and part.manifest:
                part.buffer.view(*part.manifest.extents[0])[5] ^= 1

    return flip_a_bit


def holders(pods, rank):
    has = pods.on(range(3), lambda store: any(p.id.rank == rank for p in store.memory.parts()))
    return [pod for pod in range(3) if has[pod]]


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("ddp random", [0, 1], [2, 1]),
        ("ddp random fixed", [0, 1, 2], [0, 1, 2]),
        ("fsdp random", [0, 1, 2], [1, 2, 0]),
    ],
)
def test_training_goes_on_bit_for_bit_after_a_pod_is_lost(pods, kind, before, after):
    expected = pods.attempt(before, training(kind, 30))[0][1]
    pods.new_run()
    pods.attempt(before, training(kind, 13))
    assert not pods.said.strip().count("kubecollective")
    pods.lose(0)
    for made, weights in pods.attempt(after, training(kind, 30)):
        assert made == list(range(13, 30)) and torch.equal(weights, expected)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_goes_on_within_rounding_at_any_size(pods, kind):
    ((_, expected),) = pods.attempt([0], training(kind, 40))
    pods.new_run()
    for members, steps in ([0, 1], 10), ([0, 1, 2], 20), ([2], 30), ([0, 1], 40):
        made, weights = pods.attempt(members, training(kind, steps))[0]
        assert made == list(range(steps - 10, steps))
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-6)
    assert not torch.allclose(pods.attempt([0], training(kind, 41))[0][1], expected, 1e-4, 1e-6)


def test_shared_state_is_stored_once_for_each_copy(pods):
    _, weights = pods.attempt([0, 1, 2], training("ddp wide", 1))[0]
    stored = pods.on(
        range(3),
        lambda store: sum(n for part in store.memory.parts() for _, n in part.manifest.extents),
    )
    assert sum(stored) == pytest.approx(2 * 3 * weights.nbytes, rel=0.03)  # with Adam's moments


def test_a_tensor_that_is_equal_at_first_and_then_differs_is_kept_for_each_rank(pods):
    def script(rank, store):
        own = torch.nn.Module()
        own.register_buffer("order", torch.arange(50_000))
        for step in kc.State(own=own).steps(5):
            if step == 3:
                own.order.copy_(own.order.roll(1024 * rank))
        return own.order[0].item()

    assert pods.attempt([0, 1], script) == pods.attempt([0, 1], script) == [0, 50_000 - 1024]


def test_a_damaged_copy_is_passed_over_and_with_none_left_it_says_so(pods):
    pods.attempt([0, 1, 2], counting(1))
    pods.on(holders(pods, 1)[:1], damage(1))
    assert pods.attempt([0, 1, 2], counting(1)) == [(None, [1]), (None, [2]), (None, [3])]
    pods.on(range(3), damage(1))
    assert pods.attempt([0, 1, 2], counting(2)) == [(0, [2]), (0, [4]), (0, [6])]
    assert "its part of rank 1 is damaged" in pods.said and "Starting at step 0" in pods.said


def test_parts_of_two_steps_are_never_mixed(pods):
    def two_snapshots(rank, store):
        own = torch.nn.Module()
        own.register_buffer("total", torch.zeros(4096))
        state = kc.State(own=own)
        with mock.patch.object(Stored, "keep_only"):  # As if the ranks had died just before that.
            for total in (1, 2):
                for _ in state.steps(total):
                    own.total += rank + 1

    def tear_the_newest(store):
        for part in store.memory.parts():
            if part.id.rank == 1 and part.manifest.step == 2:
                part.manifest = None

    pods.attempt([0, 1], two_snapshots)
    pods.on([0, 1], tear_the_newest)
    assert pods.attempt([0, 1], counting(3)) == [(1, [3]), (1, [6])]


@pytest.mark.slow
def test_a_snapshot_whose_copy_fails_does_not_count_and_the_one_before_stays(pods):
    def cut_off(rank, store):
        if rank == 1:
            store.configure(replace(store.settings, targets=(Address("127.0.0.1", 1),)))
        own = torch.nn.Module()
        own.register_buffer("total", torch.zeros(4096))
        state = kc.State(own=own)
        for _ in state.steps(40):
            own.total += rank + 1
            time.sleep(0.02)
        return state.snapshot_step

    pods.attempt([0, 1], counting(3))
    assert pods.attempt([0, 1], cut_off) == [3, 3]
    assert pods.said.count("has not taken its copy") == 1
    pods.lose(1)
    assert pods.attempt([0, 2], counting(4)) == [(3, [4]), (3, [8])]


@pytest.mark.slow
def test_another_run_and_another_state_start_from_nothing(pods):
    def two_phases(rank, store):
        return [counting(steps)(rank, store)[0] for steps in (2, 5)]

    assert pods.attempt([0, 1], two_phases) == [[0, 0]] * 2
    assert pods.attempt([0, 1], lambda r, s: [counting(6)(r, s)[0] for _ in "ab"]) == [[2, 5]] * 2
    pods.new_run()
    assert pods.attempt([0, 1], counting(3))[0] == (0, [3])
    pods.attempt([0, 1], training("ddp", 3))
    assert pods.attempt([0, 1], training("ddp wide", 4))[0][0] == [0, 1, 2, 3]


def test_a_warm_role_restores_only_what_it_has_lost(pods):
    pods.attempt([0, 1], counting(3))
    first = pods.epoch
    assert pods.attempt([0, 1], counting(2), state_epoch=first)[0] == (0, [2])
    assert pods.attempt([0, 1], counting(4))[0] == (2, [4])


@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_warm_loop_that_was_cut_short_goes_back_to_its_snapshot(pods, keeps_state):
    def script(rank, store):
        if not (keeps_state and hasattr(store, "kept")):
            own = torch.nn.Module()
            own.register_buffer("total", torch.zeros(()))
            store.kept = own, kc.State(own=own)
        own, state = store.kept
        steps = state.steps()
        began = (state.step, own.total.item())
        for _ in steps:
            own.total += 1
            if state.snapshot_step:
                break
        return began, state.snapshot_step

    pods.on([0, 1], lambda store: vars(store).pop("kept", None) and None)
    (_, step), _ = pods.attempt([0, 1], script)
    (began, total), _ = pods.attempt([0, 1], script, state_epoch=pods.epoch)[0]
    assert began == total >= step


def test_a_further_rank_gets_only_the_generators_that_all_had_in_common(pods):
    def script(rank, store):
        random.seed(rank)
        torch.manual_seed(0)
        for _ in kc.State().steps(1):
            torch.rand(5)
        return torch.rand(1).item(), random.random()

    pods.attempt([0, 1], script)
    shared, own = zip(*pods.attempt([0, 1, 2], script), strict=True)
    assert (len(set(shared)), len(set(own))) == (1, 3)


def test_a_suspension_during_the_last_step_gets_its_checkpoint(pods, tmp_path):
    def script(rank, store):
        with mock.patch.dict(os.environ, KUBECOLLECTIVE_RANK=str(rank)):
            for _ in kc.State(checkpoints=tmp_path).steps(1):
                loop_notes.ask_to_stop(rank)
        rundir.forget_rank(rank)

    pods.attempt([0, 1], script, stop=Stop.CHECKPOINT)
    assert (tmp_path / "step-00000001/.metadata").exists()


def test_copies_stay_on_a_node_rather_than_overfill_the_one_pod_on_another(pods):
    def attempt(mebibytes):
        pods.new_run()
        pods.attempt([0, 1, 2], counting(2, 1 << 20), nodes="aab", memory=mebibytes << 20)
        return pods.said, pods.on(range(3), lambda store: len(store.memory.parts()))

    assert attempt(25) == ("", [2, 1, 3])
    said, held = attempt(24)
    assert "too small to have every copy on another node" in said and held == [2, 2, 2]


@pytest.mark.parametrize(("mebibytes", "warns"), [(12, True), (13, False)])
def test_a_job_is_told_when_one_state_will_displace_another(pods, mebibytes, warns):
    def two_phases(rank, store):
        with mock.patch.dict(os.environ, KUBECOLLECTIVE_RANK=str(rank)):
            return [counting(3, 1 << 20)(rank, store) for _ in range(2)]

    pods.attempt([0], two_phases, memory=mebibytes << 20)
    assert ("Add 1Mi to recovery.snapshots.memory" in pods.said) == warns


@pytest.mark.parametrize("kind", ["ddp random", "fsdp random"])
@pytest.mark.slow
def test_the_newer_of_a_checkpoint_and_a_snapshot_wins(pods, tmp_path, kind):
    def save_at(step):
        return lambda state, _: state.save() if state.step + 1 == step else None

    def run(steps, **options):
        return pods.attempt([0, 1], training(kind, steps, checkpoints=tmp_path, **options))[0]

    expected = pods.attempt([0, 1], training(kind, 12))[0][1]
    pods.new_run()
    run(8, after_step=save_at(5))
    assert run(9)[0] == [8]
    pods.lose(0, 1)
    assert run(6)[0] == [5]
    assert "there is no snapshot. Loading the checkpoint of step 5" in pods.said
    with pytest.raises(Failed, match="ZeroDivisionError"):
        run(12, after_step=lambda state, _: (state.save(), 1 / 0))
    (tmp_path / "step-00000011").mkdir()  # It was cut short.
    made, weights = run(12)
    assert made[0] == 7 and torch.equal(weights, expected)


@pytest.mark.slow
def test_a_checkpoint_in_a_folder_is_loaded_at_another_size(pods, tmp_path):
    expected = pods.attempt([0], training("fsdp", 8))[0][1]
    pods.new_run()
    saving = training("fsdp", 4, checkpoints=tmp_path, after_step=lambda state, _: state.save())
    pods.attempt([0, 1, 2], saving)
    pods.new_run()
    made, weights = pods.attempt([0, 1], training("fsdp", 8, checkpoints=tmp_path))[0]
    assert made == [4, 5, 6, 7]
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_after_two_restores_that_fail_it_falls_back(pods):
    def script(fails):
        class Picky:
            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                assert not fails

        def run(rank, store):
            loaded = []
            own = kc.Checkpoints(latest=lambda: 2, load=loaded.append)
            return list(kc.State(picky=Picky(), checkpoints=own).steps(4)), loaded

        return run

    assert pods.attempt([0, 1], script(False)) == [([2, 3], [2])] * 2
    for fails in (True, False, True, True):  # One that works resets the count.
        if fails:
            with pytest.raises(Failed, match="AssertionError"):
                pods.attempt([0, 1], script(True))
        else:
            assert pods.attempt([0, 1], script(False)) == [([], [])] * 2
    assert pods.attempt([0, 1], script(True)) == [([2, 3], [2])] * 2
    assert "has failed 2 times in a row" in pods.said


@pytest.mark.parametrize(("copies", "least_pods", "needed"), [(2, 3, 17), (1, 3, 13), (2, 2, 25)])
@pytest.mark.slow
def test_state_that_does_not_fit_fails_at_the_first_step_and_the_advice_is_enough(
    pods, copies, least_pods, needed
):
    def script(rank, store):
        steps = []
        try:
            own = torch.nn.Module()
            own.register_buffer("total", torch.full((1 << 20,), float(rank)))
            state = kc.State(own=own)
            for step in state.steps(30):
                steps.append(step)
                time.sleep(0.01)
        except MemoryError as error:
            return steps, str(error)
        return state.snapshot_step, store.memory.used

    def attempt(mebibytes):
        options = {"memory": mebibytes << 20, "least_pods": least_pods}
        return pods.attempt([0, 1, 2], script, copies, **options)

    for steps, message in attempt(needed - 1):
        assert steps == [0] and message.endswith(f"Set it to at least {needed}Mi")
    for step, used in attempt(needed):
        assert step == 30 and used <= needed << 20


def test_sharded_state_that_is_not_shaped_like_its_parameter_comes_back(pods):
    def script(steps):
        def run(rank, store):
            model = snapshot_job.build("fsdp")["model"]
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            first = next(model.parameters())
            for _ in kc.State(model=model, optimizer=optimizer).steps(steps):
                optimizer.state[first] = {"rows": first.detach().sum(dim=1)}
            return optimizer.state[first]["rows"].full_tensor()

        return run

    assert torch.equal(pods.attempt([0, 1], script(1))[0], pods.attempt([0, 1, 2], script(1))[0])


def test_ranks_that_give_different_names_are_told_so(pods):
    def script(rank, store):
        return list(kc.State(**{f"stage{rank}": torch.nn.Linear(1, 1)}).steps(2))

    with pytest.raises(Failed, match="the same names"):
        pods.attempt([0, 1], script)
