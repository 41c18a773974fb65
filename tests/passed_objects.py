"""Checks that Ray's object store gives up what a driver passes to calls, on any kind of group.

As a script, it is a driver on the cluster of the group that `kc.connect()` finds.
"""

import contextlib
import gc
import sys
import time

import cloudpickle
import numpy as np
import pytest
import ray
from ray._private import internal_api

import kubecollective as kc
from hack.waiting import wait_for

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIZE = 4 << 20


def stored_bytes():
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    reply = internal_api.get_memory_info_reply(state)
    return reply.store_stats.object_store_bytes_used


@contextlib.contextmanager
def freed_afterwards(what):
    yield
    wait_for(lambda: stored_bytes() < SIZE, f"the object store to give up {what}", 20)


def put():
    return ray.put(np.ones(SIZE, np.uint8))


def total(ctx, nested):
    return int(ray.get(nested["reference"]).sum())


def fail(ctx, passed):
    raise ValueError("no")


def check_all(group):
    """No garbage collector runs meanwhile: an idle process's would not."""
    group.run(lambda ctx: gc.disable())
    gc.disable()
    try:
        for check in (after_success, after_failure, while_a_rank_keeps_it, large_arguments):
            check(group)
    finally:
        gc.enable()
        group.run(lambda ctx: gc.enable())
    in_a_cycle(group)


def after_success(group):
    with freed_afterwards("a call's argument"):
        assert set(group.run(total, {"reference": put()})) == {SIZE}
    with freed_afterwards("the arguments of queued calls, whose futures are kept"):
        futures = [group.submit(total, {"reference": put()}) for _ in range(3)]
        assert [set(future.result()) for future in futures] == [{SIZE}] * 3


def after_failure(group):
    with freed_afterwards("the argument of a call that raised"):
        future = group.submit(fail, put())
        assert isinstance(future.exception(), kc.RankError)
    with freed_afterwards("the arguments of a call that timed out, and of one that never ran"):
        running = group.submit(
            lambda ctx, _: [time.sleep(0.01) for _ in range(9999)], put(), timeout=0.5
        )
        waiting = group.submit(fail, put())
        assert waiting.cancel()
        assert isinstance(running.exception(), TimeoutError)


def while_a_rank_keeps_it(group):
    @ray.remote(num_cpus=0)
    class Owner:
        def __init__(self):
            self.reference = put()

        def total(self):
            return total(None, vars(self))

    def use(ctx):
        reference, actor = ctx.state["kept"]
        return total(ctx, {"reference": reference}), ray.get(actor.total.remote())

    with freed_afterwards("an object and an actor that a rank had kept"):
        group.rank(1).run(lambda ctx, *kept: ctx.state.update(kept=kept), put(), Owner.remote())
        wait_for(lambda: stored_bytes() >= 2 * SIZE, "the actor to start")
        before = stored_bytes()
        group.rank(0).run(lambda ctx, _: None, put())
        wait_for(lambda: stored_bytes() <= before, "a later call's argument to be freed")
        assert group.rank(1).run(use) == (SIZE, SIZE)
        group.rank(1).run(lambda ctx: ctx.state.__delitem__("kept"))


def large_arguments(group):
    with freed_afterwards("a large argument and a large result"):
        assert set(group.run(lambda ctx, data: data, bytes(SIZE))) == {bytes(SIZE)}
    with freed_afterwards("the large argument of a call that raised"), pytest.raises(kc.RankError):
        group.run(fail, bytes(SIZE))


def in_a_cycle(group):
    def leave_in_cycle(ctx, cycle):
        cycle.append(cycle)
        gc.collect(1)  # From now on, only a full collection finds it.

    with freed_afterwards("an argument that the ranks left in a cycle"):
        group.run(leave_in_cycle, [put()])


def dataset_shards(group):
    def rows(ctx, shards):
        return sum(len(batch["data"]) for batch in shards[ctx.rank].iter_batches(batch_size=None))

    def dataset():
        return ray.data.from_numpy_refs([put() for _ in range(ranks)])

    ranks = len(group.run(lambda ctx: None))
    with freed_afterwards("the shards"):
        assert group.run(rows, dataset().split(ranks)) == [SIZE] * ranks
    with freed_afterwards("the streamed shards"):
        assert sum(group.run(rows, dataset().streaming_split(ranks))) == ranks * SIZE


if __name__ == "__main__":
    ray.init(logging_level="ERROR")
    with kc.connect() as connected:
        check_all(connected)
        dataset_shards(connected)
