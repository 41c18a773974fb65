"""What the Trainer's callback refuses. tests/local has the callbacks' main test."""

from importlib.util import find_spec

import pytest
import torch

from tests.unit.snapshots.pods import Failed

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="it needs transformers")


def test_an_elastic_role_needs_max_steps(pods, tmp_path):
    def training(**length):
        def script(rank, store):
            from transformers import Trainer, TrainingArguments

            from kubecollective.callbacks.transformers import SnapshotCallback

            class Model(torch.nn.Linear):
                def forward(self, inputs):
                    return {"loss": super().forward(inputs).sum()}

            arguments = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **length)
            trainer = Trainer(Model(1, 1), arguments, train_dataset=[{"inputs": torch.ones(1)}])
            trainer.add_callback(SnapshotCallback(trainer))
            return trainer.train().global_step

        return script

    with pytest.raises(Failed, match="in a role with minReplicas, set max_steps"):
        pods.attempt([0], training(num_train_epochs=2), is_elastic=True)
    assert pods.attempt([0], training(max_steps=2), is_elastic=True) == [2]
