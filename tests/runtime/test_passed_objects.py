"""What a call to a group of plain Ray actors is passed, and what it returns."""

import pytest
import ray

import kubecollective as kc
from kubecollective_worker.contracts.limits import MIB
from tests import passed_objects


@pytest.fixture(scope="module")
def group():
    class Empty:
        pass

    ray.init(
        "local",
        num_cpus=0,
        include_dashboard=False,
        object_store_memory=400 * MIB,
        _system_config={"free_objects_period_milliseconds": 10},
    )
    try:
        actors = [ray.remote(Empty).options(num_cpus=0).remote() for _ in range(2)]
        yield kc.create_collective_group(actors, "gloo")
    finally:
        ray.shutdown()


def test_passed_objects_are_freed(group):
    passed_objects.check_all(group)


def test_one_rank_may_return_more_than_its_share(group):
    with passed_objects.freed_afterwards("the result"):
        results = group.run(lambda ctx: bytes(70 * MIB) if ctx.rank == 0 else b"")
    assert list(map(len, results)) == [70 * MIB, 0]
    with pytest.raises(kc.RankError, match="the ranks' results are 140 MiB"):
        group.run(lambda ctx: bytes(70 * MIB))
