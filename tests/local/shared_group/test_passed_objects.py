"""What a call is passed and what it returns: large results, and Ray's objects."""

import os
import subprocess
import sys

import pytest

import kubecollective as kc
from hack import paths
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES
from kubecollective_worker.host import rundir


def test_one_rank_may_return_the_whole_limit(local_group):
    size = MAX_RESULT_BYTES - 1000
    with kc.connect() as group:
        results = group.run(lambda ctx: b"x" * size if ctx.rank == 1 else b"")
        assert results == [b"", b"x" * size, b""]
        with pytest.raises(kc.RankError, match=r"rank 2 raised .*the result is 128 MiB"):
            group.run(lambda ctx: bytes(MAX_RESULT_BYTES) if ctx.rank == 2 else None)


@pytest.mark.slow
def test_the_objects_that_a_ray_driver_passes_are_freed(local_group):
    with kc.connect() as group:
        in_pod = group.rank(0).run(lambda ctx: rundir.container_environment())
    of_ray = {name: value for name, value in in_pod.items() if name.startswith("RAY_")}
    driver = [sys.executable, "-m", "tests.passed_objects"]
    subprocess.run(driver, env=os.environ | of_ray, cwd=paths.ROOT, check=True, timeout=180)
