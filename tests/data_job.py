"""Runs examples/data/train.py, and prints which rows each rank got, and from what kind of pod.

With a file as its argument, the task that creates that file kills its own pod's container.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import preprocessing
from ray.data import DataIterator

MARKER = sys.argv[1:]
iter_torch_batches = DataIterator.iter_torch_batches


def featurize(batch):
    import preprocessing  # In a task, this is the example's own.

    first_process = int(os.environ["KUBECOLLECTIVE_POD_LOG"].split("/")[2])
    in_cpu_pod = Path(f"/proc/{first_process}/cmdline").read_text().endswith("entry.py\0cpu\0")
    if MARKER and in_cpu_pod and 2048 in batch["id"] and not Path(*MARKER).exists():
        Path(*MARKER).touch()
        os.kill(first_process, signal.SIGKILL)
        signal.pause()
    return preprocessing.featurize(batch) | {"in_cpu_pod": np.full(len(batch["id"]), in_cpu_pod)}


def recorded(self, **options):
    for batch in iter_torch_batches(self, **options):
        print("batch", json.dumps([batch["id"].tolist(), bool(batch["in_cpu_pod"].all())]))
        yield batch


preprocessing.featurize, DataIterator.iter_torch_batches = featurize, recorded
runpy.run_path("train.py", run_name="__main__")
