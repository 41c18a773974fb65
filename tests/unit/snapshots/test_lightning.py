"""Which samples Lightning trains on after a restore. tests/local has the callbacks' main test."""

import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

# Importing it here would set variables that other tests' processes inherit.
pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="it needs Lightning")

SAMPLES = 24


def fitting(fail_after=None, size=1):
    """It fails once a snapshot is whole after that step. Returns each step's samples."""

    def script(rank, store):
        import lightning

        from kubecollective.callbacks.lightning import SnapshotCallback
        from kubecollective_worker.rank.state.pace import Pace

        snapshots, seen = SnapshotCallback(), {}

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(1))

            def training_step(self, batch):
                if fail_after and (snapshots.snapshot_step or 0) > fail_after:
                    raise InterruptedError
                seen[self.global_step] = batch.tolist()
                snapshots._snapshots._loop._writer.outcome(block=True)
                return (self.weight * torch.rand(1)).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        torch.manual_seed(0)
        variables = {"WORLD_SIZE": str(size), "NODE_RANK": str(rank), "LOCAL_RANK": "0"}
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("kubecollective_worker.rank.state.pace._MAX_STEPS_BETWEEN_POLLS", 1),
            mock.patch.object(Pace, "interval", 0),
            contextlib.suppress(InterruptedError),
        ):
            lightning.Trainer(
                accelerator="cpu",
                strategy="ddp" if size > 1 else "auto",
                num_nodes=size,
                max_epochs=2,
                barebones=True,
                callbacks=[snapshots],
            ).fit(Module(), torch.utils.data.DataLoader(range(SAMPLES), shuffle=True))
        return seen

    return script


@pytest.mark.parametrize("step", [2, SAMPLES + 2])
def test_one_process_goes_on_in_the_same_shuffled_order(pods, step):
    (expected,) = pods.attempt([0], fitting())
    pods.new_run()
    pods.attempt([0], fitting(fail_after=step))
    (rest,) = pods.attempt([0], fitting())
    assert min(rest) > step and rest == {n: each for n, each in expected.items() if n >= min(rest)}


@pytest.mark.slow
def test_a_larger_world_goes_on_at_the_same_sample_of_the_epoch(pods):
    pods.attempt([0, 1], fitting(fail_after=2, size=2))
    rest, *_ = pods.attempt([0, 1, 2], fitting(size=3))
    assert min(rest) > 2 and len(rest) == 2 * SAMPLES // 3 - 2 * min(rest) // 3
