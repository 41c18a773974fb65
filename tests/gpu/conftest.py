"""`make test-gpu`: NCCL on this host's GPUs. With no GPU, the same tests run as a rehearsal."""

import subprocess

import pytest

from hack import nccl
from hack.waiting import wait_for


def used_mebibytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


@pytest.fixture(scope="module")
def rehearsal():
    """Whether there is no GPU. On a real one, each file must give back the memory that it took."""
    if not nccl.gpu_count():
        yield True
        return
    before = used_mebibytes()
    yield False
    # A process's context alone takes hundreds of MiB.
    # It waits long enough for other files to end, in case they run side by side.
    wait_for(lambda: used_mebibytes() < before + 64, "the GPU's memory to be free", timeout=180)
