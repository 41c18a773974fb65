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

    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=400 * MIB)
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


def test_the_shards_of_a_dataset_are_freed(group):
    def rows(ctx, shards):
        return sum(len(batch["data"]) for batch in shards[ctx.rank].iter_batches(batch_size=None))

    def dataset():
        return ray.data.from_numpy_refs([passed_objects.put() for _ in range(2)])

    with passed_objects.freed_afterwards("the shards"):
        assert group.run(rows, dataset().split(2)) == [passed_objects.SIZE] * 2
    with passed_objects.freed_afterwards("the streamed shards"):
        assert sum(group.run(rows, dataset().streaming_split(2))) == 2 * passed_objects.SIZE
