"""The work that the CPU pods do. They import this module from their own copy of the folder."""

import numpy as np

FEATURES = 16


def featurize(batch):
    """Stands for decoding, tokenizing or augmenting: it makes a sample of each row's number."""
    inputs = np.sin(np.outer(batch["id"], np.arange(1, FEATURES + 1))).astype(np.float32)
    return {"id": batch["id"], "inputs": inputs, "targets": inputs.sum(axis=1, keepdims=True)}
