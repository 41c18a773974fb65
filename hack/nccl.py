"""Runs NCCL groups on this host for tests and benchmarks: on its GPUs, or as a rehearsal.

This imports nothing of the cluster's tools, which a bare GPU host lacks.
"""

import functools
import os

from hack import paths
from kubecollective.local_group import host

SITE = paths.ROOT / "tests" / "rehearsal" / "site"


gpu_count = functools.cache(host.installed_gpus)


def variables(gpus: int, rehearsal: bool, host_per_rank: bool) -> dict[str, str]:
    """The environment variables that make this host show `gpus` GPUs.

    Real ones are shared if there are too few, which needs `host_per_rank`.
    """
    available = gpus if rehearsal else gpu_count()
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(str(index % available) for index in range(gpus)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "TEST_NCCL_HOST_PER_RANK": "1" if host_per_rank else "",
        "TEST_NCCL_REHEARSAL": "1" if rehearsal else "",
        # Up to torch 2.14, a job's watchdog sleeps four times this long before it ends the process.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    }


def torchrun_variables(ranks: int, rehearsal: bool, host_per_rank: bool) -> dict[str, str]:
    """The same for torchrun, all of whose ranks see one list of GPUs, in which none may repeat."""
    found = variables(ranks if rehearsal else min(ranks, gpu_count()), rehearsal, host_per_rank)
    return found | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
