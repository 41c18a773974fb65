"""Nothing that one call began pairs with a later call: on each backend, over plain Ray actors."""

import queue
import threading
from functools import partial

import cloudpickle
import pytest
import ray
import torch
import torch.distributed as dist

import kubecollective as kc
from tests import pairing_cases
from tests.pairing_cases import WITH_SUBGROUPS, cases, check

cloudpickle.register_pickle_by_value(pairing_cases)
ray.cloudpickle.register_pickle_by_value(pairing_cases)


@pytest.fixture(scope="module")
def actors():
    class Serial:
        def leave_a_send(self):
            self.work = dist.isend(torch.tensor([111]), (dist.get_rank() + 1) % 3)

        def pass_on(self, value):
            work = dist.isend(torch.tensor([value]), (dist.get_rank() + 1) % 3)
            received = torch.tensor([0])
            dist.recv(received, (dist.get_rank() - 1) % 3)
            self.works = self.work, work
            return received.item()

        def on_formed(self, ctx):
            def serve():
                while True:
                    self.results.put(self.jobs.get()())

            if not hasattr(self, "jobs"):
                self.jobs, self.results = queue.Queue(), queue.Queue()
                threading.Thread(target=serve, daemon=True).start()

        def on_own_thread(self, job):
            self.jobs.put(job)
            return self.results.get()

    class Async(Serial):
        async def idle(self):
            pass

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        kinds = [(Serial, {}), (Serial, {"max_concurrency": 2}), (Async, {})]
        yield [ray.remote(kind).options(num_cpus=0, **own).remote() for kind, own in kinds]
    finally:
        ray.shutdown()


@pytest.fixture(scope="module", params=["gloo", "ray", "gloo beside ray"])
def group(request, actors):
    backend, _, beside = request.param.partition(" beside ")
    if beside:
        kc.create_collective_group(actors, beside)
    yield kc.create_collective_group(actors, backend)
    kc.destroy_all_collective_groups()


def skip_unless_first(group):
    if len(kc.get_collective_groups(group.actors)) > 1:
        pytest.skip("only an actor's first group has subgroups, and serves its direct methods")


@pytest.mark.parametrize("case", cases())
def test_each_case(group, case):
    if case in WITH_SUBGROUPS:
        skip_unless_first(group)
    check(case, group)


def test_a_send_that_a_direct_method_left_gives_a_call_no_value(group):
    skip_unless_first(group)
    ray.get([actor.leave_a_send.remote() for actor in group.actors])
    with pytest.raises(kc.RankError, match="began outside this call"):
        group.call("pass_on", 222, timeout=60)
    pairing_cases.assert_nothing_is_left(group)


def test_an_actors_own_thread_serves_each_call_and_may_leave_nothing_either(group):
    def leave_a_send(ctx):
        send = partial(dist.isend, torch.tensor([111]), (ctx.rank + 1) % 3)
        ctx.state["send"] = ctx.actor.on_own_thread(send)

    for value in (1, 2):
        add = partial(kc.all_reduce, value)
        assert group.call("on_own_thread", add, timeout=60) == [3 * value] * 3
    with pytest.raises(kc.RankError, match="a send that no rank received"):
        group.run(leave_a_send, timeout=60)
    pairing_cases.assert_nothing_is_left(group)


def test_checkpoints_are_saved_in_the_background_while_calls_go_on(group, tmp_path):
    def save(ctx, step):
        from torch.distributed import checkpoint

        if step:
            ctx.state["saving"].result()
        else:
            ctx.state["own"] = dist.new_group(backend="gloo")
        ctx.state["saving"] = checkpoint.async_save(
            {"weight": torch.ones(4)},
            checkpoint_id=tmp_path / str(step),
            process_group=ctx.state["own"],
        )
        if ctx.rank == step:
            ctx.state["saving"].result()
        return ctx.epoch

    skip_unless_first(group)
    assert len({tuple(group.run(save, step, timeout=60)) for step in range(3)}) == 1
    group.run(lambda ctx: bool(ctx.state.pop("saving").result()), timeout=60)
    assert len(list(tmp_path.glob("*/.metadata"))) == 3


def test_a_model_of_an_earlier_epoch_fails_with_the_cause_and_costs_no_further_epoch(group):
    def build(ctx):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        ctx.state["model"] = model

    def step(ctx, typo=False):
        if typo and ctx.rank == 1:
            raise NameError("modle")
        ctx.state["model"](torch.ones(2)).sum().backward()

    group.run(build, timeout=60)
    with pytest.raises(kc.RankError, match="modle\nThe ranks have lost their process groups"):
        group.run(step, typo=True, timeout=60)
    epochs = group.run(lambda ctx: ctx.epoch)
    with pytest.raises(kc.RankError, match=r"no longer exists.*rank 1 raised NameError: modle"):
        group.run(step, timeout=60)
    assert group.run(lambda ctx: ctx.epoch) == epochs

    group.on_formed(build, timeout=60)
    with pytest.raises(kc.RankError, match="modle"):
        group.run(step, typo=True, timeout=60)
    group.run(step, timeout=60)
    group.on_formed(None)
