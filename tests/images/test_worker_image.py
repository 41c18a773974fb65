"""`make test-images`: what the CUDA image must hold for NCCL and for `torch.compile`."""

import kubecollective as kc
from hack.groups import applied


def test_it_has_the_verbs_libraries_a_compiler_and_the_driver_that_its_torch_needs(
    cluster, namespace
):
    def inspect(ctx):
        import ctypes
        import glob
        import os

        import torch

        ctypes.CDLL("libibverbs.so.1")  # as NCCL loads it
        doubled = torch.compile(lambda value: value.sin() * 2)(torch.zeros(3)).tolist()
        mellanox = glob.glob("/usr/lib/*/libibverbs/libmlx5*")
        return doubled, bool(mellanox), os.environ["NVIDIA_REQUIRE_CUDA"], torch.version.cuda

    with applied(cluster, namespace, "image", {"workers": [{}]}) as group:
        group.wait_ready(timeout=300)
        with kc.connect(group.name, namespace) as client:
            doubled, mellanox, required, built_for = client.rank(0).run(inspect, timeout=300)
    assert (doubled, mellanox) == ([0, 0, 0], True)
    assert required == f"cuda>={built_for.partition('.')[0]}.0"
