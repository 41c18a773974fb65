"""Runs NCCL groups on this host for tests and benchmarks: on its GPUs, or as a rehearsal.

This imports only the standard library, because a GPU host may have none of the other tools.
"""

import functools
import os
import shutil
import subprocess

from hack import paths

SITE = paths.ROOT / "tests" / "rehearsal" / "site"


@functools.cache
def gpu_count() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout
    return sum(line.startswith(b"GPU ") for line in listed.splitlines())


def variables(gpus: int, rehearsal: bool, host_per_rank: bool) -> dict[str, str]:
    """The environment in which this host shows so many GPUs.

    Real ones are shared if there are too few, which needs `host_per_rank`.
    """
    available = gpus if rehearsal else gpu_count()
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(str(index % available) for index in range(gpus)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "TEST_NCCL_HOST_PER_RANK": "1" if host_per_rank else "",
        "TEST_NCCL_REHEARSAL": "1" if rehearsal else "",
    }


def torchrun_variables(ranks: int, rehearsal: bool, host_per_rank: bool) -> dict[str, str]:
    """The same for torchrun, all of whose ranks see one list of GPUs, in which none may repeat."""
    found = variables(ranks if rehearsal else min(ranks, gpu_count()), rehearsal, host_per_rank)
    return found | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
