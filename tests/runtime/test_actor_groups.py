"""Groups over plain Ray actors. Most tests share one serial, one threaded and one async actor."""

import asyncio
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
import ray
import torch
import torch.distributed as dist

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.plain_ray import dispatch, registry

for pickler in (cloudpickle, ray.cloudpickle):
    pickler.register_pickle_by_value(sys.modules[__name__])

NAMESPACE = "actor-groups"
BACKENDS = ("gloo", "ray")


class Plain:
    def total(self, value):
        tensor = torch.tensor([value])
        dist.all_reduce(tensor)
        return tensor.item()

    def thread(self):
        return threading.get_ident()

    def hold(self, until):
        until.with_suffix(".held").touch()
        while not until.exists():
            time.sleep(0.01)


class Async(Plain):
    async def thread(self):
        await asyncio.sleep(0)
        return threading.get_ident()


def start(kind=Plain, **options):
    return ray.remote(kind).options(num_cpus=0, **options).remote()


def inside(actors, function):
    """Run a function in each actor, past any group."""
    return ray.get([actor.__ray_call__.remote(lambda _: function()) for actor in actors])


def traces():
    tables = dist.distributed_c10d._world
    return len(dispatch._members) + len(tables.pg_map) + dist.is_initialized()


def total(ctx, value=1):
    tensor = torch.tensor([value * (ctx.rank + 1)])
    dist.all_reduce(tensor)
    return tensor.item()


def spin(ctx, marker=None):
    if marker:
        marker.touch()
    while True:
        time.sleep(0.01)


def last_rank_never_comes(ctx, marker=None):
    return spin(ctx, marker) if ctx.rank == ctx.world_size - 1 else total(ctx, 1000)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """A folder from which both this process and the actors import."""
    folder = tmp_path_factory.mktemp("modules")
    (folder / "shared_module.py").write_text("def answer(ctx=None):\n    return 1, id(answer)\n")
    return folder


@pytest.fixture(scope="module")
def address(modules):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(modules), prepend=os.pathsep)
        patch.syspath_prepend(modules)
        context = ray.init(
            "local",
            num_cpus=2,
            namespace=NAMESPACE,
            include_dashboard=False,
            object_store_memory=100 << 20,
        )
        yield context.address_info["gcs_address"]
        ray.shutdown()


@pytest.fixture(scope="module")
def trio(address):
    return [start(), start(max_concurrency=4), start(Async)]


@pytest.fixture
def actors(trio):
    yield trio
    kc.destroy_all_collective_groups()
    wait_for(lambda: inside(trio, traces) == [0, 0, 0], "the actors to hold nothing", 20)
    assert kc.get_collective_groups([]) == []


@pytest.fixture(params=[*BACKENDS, "gloo beside another", "ray beside another"])
def group(request, actors):
    """Each backend as torch's default group, and as a standalone one."""
    backend, _, beside = request.param.partition(" ")
    if beside:
        kc.create_collective_group(actors[:2], "ray" if backend == "gloo" else "gloo")
    return kc.create_collective_group(actors, backend)


def test_ranks_follow_the_list_and_actors_can_be_used_again(actors):
    names = set()
    for order in (actors, actors[::-1]):
        group = kc.create_collective_group(order, "GLOO")
        names.add(group.name)
        ranks = group.run(lambda ctx: (ctx.rank, dist.get_rank(), ctx.local_rank, os.getpid()))
        assert ranks == [(n, n, n, pid) for n, pid in enumerate(inside(order, os.getpid))]
        assert (group.actors, group.backend) == (order, "gloo")
        assert [group.get_rank(actor) for actor in order] == [0, 1, 2]
        assert ray.get([actor.total.remote(2) for actor in order]) == [6, 6, 6]
        kc.destroy_collective_group(group.name)
        assert inside(actors, traces) == [0, 0, 0]
        with pytest.raises(kc.GroupUnavailable, match="destroyed"):
            group.run(total)
        with pytest.raises(ValueError, match="no group"):
            kc.destroy_collective_group(group)
    assert len(names) == 2


def test_bad_requests_are_refused_and_harm_no_group(actors):
    a, b, c = actors
    group = kc.create_collective_group([a, b], "gloo", "taken")
    for args, error, words in [
        (([], "gloo"), ValueError, "at least one"),
        (([c, c], "gloo"), ValueError, "unique"),
        (([c], "mpi"), ValueError, "gloo, nccl, ray"),
        (([c, "b"], "gloo"), TypeError, r"actors\[1\]"),
        ((c, "gloo"), TypeError, "list of actors"),
        (([c], "gloo", ""), ValueError, "name"),
        (([c], "gloo", "taken"), ValueError, "named taken already"),
        (([c, b], "gloo"), RuntimeError, r"actors\[1\] is already in group taken"),
    ]:
        with pytest.raises(error, match=words):
            kc.create_collective_group(*args)
    for bad in ("absent", 7):
        with pytest.raises(ValueError, match=str(bad)):
            kc.destroy_collective_group(bad)
    with pytest.raises(kc.CallRefused, match="that it is in"):
        inside([a], lambda: group.run(total))
    with pytest.raises(kc.CallRefused, match="needs a CollectiveGroup"):
        group.debug(total)
    assert group.run(total) == [3, 3]


def test_groups_are_found_by_a_subset_of_actors_and_by_backend(actors):
    a, b, c = actors
    assert kc.get_collective_groups([a]) == []
    pair = kc.create_collective_group([a, b], "gloo")
    everyone = kc.create_collective_group(actors, "ray")
    assert kc.get_collective_groups([]) == kc.get_collective_groups([b]) == [pair, everyone]
    assert kc.get_collective_groups([a, c]) == kc.get_collective_groups([a], "ray") == [everyone]
    assert kc.get_collective_groups([c], "gloo") == []
    assert pair.get_rank(c) == -1


def test_two_groups_on_the_same_actors_neither_mix_nor_deadlock(actors):
    pair = kc.create_collective_group(actors[:2], "gloo")
    everyone = kc.create_collective_group(actors[::-1], "ray")
    calls = [(n, pair.submit(total, n), everyone.submit(total, n)) for n in range(20)]
    for n, of_pair, of_everyone in calls:
        assert (of_pair.result(30), of_everyone.result(30)) == ([3 * n] * 2, [6 * n] * 3)
    kc.destroy_collective_group(pair)
    seen = everyone.run(lambda ctx: (dist.get_backend(ctx.group), kc.all_gather(ctx.rank)))
    assert seen == [("ray", [0, 1, 2])] * 3


def test_an_actors_own_default_group_is_left_alone(actors):
    def own_group():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    inside(actors[:1], own_group)
    group = kc.create_collective_group(actors, "gloo")
    assert group.run(lambda ctx: kc.all_reduce(1, group=ctx.group)) == [3, 3, 3]
    kc.destroy_collective_group(group)
    assert ray.get(actors[0].total.remote(5)) == 5
    inside(actors[:1], dist.destroy_process_group)


@pytest.mark.parametrize("backend", BACKENDS)
def test_callers_in_many_threads_and_processes_get_no_wrong_sum(actors, backend):
    def wrong(handle, first):
        values = range(first, first + 8)
        return [value for value in values if handle.run(total, value) != [6 * value] * 3]

    group = kc.create_collective_group(actors, backend)
    task = ray.remote(wrong).remote(group, 1000)
    handles = [kc.get_collective_groups(actors)[0] for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(wrong, handles, range(0, 600, 100))) == [[]] * 6
    assert ray.get(task) == []


def test_an_exception_names_its_rank_and_pairs_with_no_later_call(group):
    def fails(ctx):
        if ctx.rank == 1:
            raise KeyError("bad batch")
        return total(ctx, 1000)

    group.run(lambda ctx: ctx.state.update(kept=ctx.rank))
    with pytest.raises(kc.RankError, match="bad batch") as caught:
        group.run(fails)
    assert caught.value.rank == 1
    assert "had begun a collective that rank 1 never will" in caught.value.message
    assert "in fails" in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)
    assert group.run(lambda ctx: (total(ctx), ctx.state["kept"])) == [(6, 0), (6, 1), (6, 2)]


def test_an_unfinished_collective_is_refused_and_pairs_with_no_later_call(group):
    def only_rank_zero(ctx):
        if ctx.rank == 0:
            ctx.state["stray"] = dist.all_reduce(torch.tensor([1000]), async_op=True)

    with pytest.raises(kc.RankError, match="ranks 1-2 returned without a collective"):
        group.run(only_rank_zero, timeout=30)
    assert group.run(total, timeout=30) == [6, 6, 6]


def test_a_timeout_ends_a_sleep_and_a_loop_without_a_new_formation(actors):
    group = kc.create_collective_group(actors, "gloo")
    with pytest.raises(TimeoutError, match="ranks 0-2 had not finished"):
        group.run(lambda ctx: spin(ctx) if ctx.rank else time.sleep(600), timeout=3)
    assert group.run(lambda ctx: (total(ctx), ctx.epoch), timeout=30) == [(6, 1)] * 3


def test_a_cancelled_call_frees_ranks_that_wait_in_a_collective(actors, tmp_path):
    group = kc.create_collective_group(actors, "gloo")
    call = group.submit(last_rank_never_comes, tmp_path / "begun")
    wait_for((tmp_path / "begun").exists, "the call to begin", 20)
    assert call.cancel()
    assert group.run(total, timeout=30) == [6, 6, 6]


def test_methods_run_where_ray_runs_them_and_an_async_actor_stays_awake(actors, tmp_path):
    group = kc.create_collective_group(actors, "gloo")
    threads = group.call("thread")
    assert threads[::2] == ray.get([actor.thread.remote() for actor in actors[::2]])
    assert group.call("total", 2) == [6, 6, 6]
    assert group.rank(1).run(lambda ctx, refs: ray.get(refs), [ray.put(7)]) == [7]
    assert group.run(lambda ctx, data: len(data), bytes(1 << 20)) == [1 << 20] * 3

    call = group.submit(last_rank_never_comes, tmp_path / "begun")
    wait_for((tmp_path / "begun").exists, "the call to begin", 20)
    assert ray.get(actors[2].thread.remote(), timeout=20) == threads[2]
    kc.destroy_collective_group(group)
    assert isinstance(call.exception(20), kc.GroupUnavailable)


def test_what_ranks_print_reaches_the_caller_while_they_run(actors, tmp_path, capsys):
    def talks(ctx):
        print("first", ctx.rank)
        Plain().hold(tmp_path / "go")
        print("last", ctx.rank, file=sys.stderr)

    def printed(word):
        for text, found in zip(capsys.readouterr(), lines.values(), strict=True):
            found.extend(text.splitlines())
        return [lines[word].count(f"[rank {n}] {word} {n}") for n in range(3)] == [1, 1, 1]

    lines = {"first": [], "last": []}  # of standard output, and of standard error
    call = kc.create_collective_group(actors, "gloo").submit(talks)
    wait_for(lambda: printed("first"), "the first lines", 20)
    (tmp_path / "go").touch()
    call.result(20)
    assert printed("last") and printed("first")


def test_an_actor_keeps_its_own_module_and_runs_the_callers_edit(actors, modules):
    def own():
        return importlib.import_module("shared_module").answer()

    module = importlib.import_module("shared_module")
    group = kc.create_collective_group(actors, "gloo")
    before = inside(actors, own)
    assert group.run(module.answer) == before
    Path(module.__file__).write_text("def answer(ctx):\n    return 'edited'\n")
    assert group.run(module.answer) == ["edited"] * 3
    assert inside(actors, own) == before


def test_a_create_that_fails_or_times_out_leaves_nothing(actors, tmp_path):
    def refuse(ctx):
        raise OSError("no disk")

    ray.get(actors[1].__ray_call__.remote(lambda self: setattr(self, "on_formed", refuse)))
    with pytest.raises(kc.RankError, match="no disk") as caught:
        kc.create_collective_group(actors, "gloo", "again")
    ray.get(actors[1].__ray_call__.remote(lambda self: delattr(self, "on_formed")))
    assert caught.value.rank == 1
    assert inside(actors, traces) == [0, 0, 0]

    actors[0].hold.remote(tmp_path / "go")
    wait_for((tmp_path / "go.held").exists, "the actor to be busy", 20)
    with pytest.raises(TimeoutError, match=r"ranks? 0.* had not answered"):
        kc.create_collective_group(actors, "gloo", "again", timeout=0.5)
    assert kc.get_collective_groups([]) == []
    (tmp_path / "go").touch()
    assert kc.create_collective_group(actors, "gloo", "again").run(total) == [6, 6, 6]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_nccl_without_a_gpu_says_so(actors):
    with pytest.raises(kc.RankError, match="NCCL needs CUDA"):
        kc.create_collective_group(actors, "nccl")


def test_a_busy_actor_does_not_hold_up_destroy(actors, tmp_path):
    group = kc.create_collective_group(actors, "gloo")
    busy = actors[0].hold.remote(tmp_path / "go")
    wait_for((tmp_path / "go.held").exists, "the actor to be busy", 20)
    kc.destroy_collective_group(group)
    assert not ray.wait([busy], timeout=0)[0]
    (tmp_path / "go").touch()


def test_a_group_whose_actor_died_can_be_destroyed_and_made_again(actors):
    def dies(ctx):
        return os.kill(os.getpid(), signal.SIGKILL) if ctx.rank == 3 else total(ctx)

    mortal = start(max_restarts=1, max_task_retries=-1)
    group = kc.create_collective_group([*actors, mortal], "gloo", "mortal")
    # The periodic check may reach the restarted actor before Ray fails the call to the old one.
    with pytest.raises(kc.RankError, match=r"rank 3 failed \(Actor(Died|Restarted)") as caught:
        group.run(dies)
    assert caught.value.rank == 3
    with pytest.raises(kc.GroupUnavailable, match="rank 3 failed"):
        group.run(total)
    kc.destroy_collective_group(group)

    inside([mortal], os.getpid)
    group = kc.create_collective_group([mortal, *actors], "ray", "mortal")
    alone = kc.create_collective_group([mortal], "gloo")
    assert group.run(total) == [10] * 4
    mortal.__ray_terminate__.remote()
    wait_for(lambda: alone not in kc.get_collective_groups([]), "the dead group to go", 20)
    for broken in (alone, group):
        kc.destroy_collective_group(broken)
    with pytest.raises(kc.RankError, match="rank 3 failed"):
        kc.create_collective_group([*actors, mortal], "gloo")
    assert kc.create_collective_group(actors, "gloo").run(total) == [6, 6, 6]


def test_another_driver_sees_and_uses_a_group_but_destroys_only_its_own(actors, address):
    script = f"""
import ray, kubecollective as kc
ray.init({address!r}, namespace={NAMESPACE!r})
[group] = kc.get_collective_groups([])
kc.destroy_all_collective_groups()
print(group.name, group.run(lambda ctx: kc.all_reduce(ctx.rank)))
"""
    group = kc.create_collective_group(actors, "gloo", "seen")
    assert "seen [3, 3, 3]" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert group.run(total) == [6, 6, 6]


def set_in_registry(name, value):
    ray.get(registry.find().__ray_call__.remote(lambda _: setattr(registry, name, value)))


def test_the_call_of_a_killed_caller_is_withdrawn(actors, tmp_path):
    group, begun = kc.create_collective_group(actors, "gloo"), tmp_path / "begun"
    caller = ray.remote(lambda: group.run(last_rank_never_comes, begun)).remote()
    wait_for(begun.exists, "the call to begin", 30)
    ray.cancel(caller, force=True, recursive=False)
    set_in_registry("_SILENT_SECONDS", 0)
    try:
        ray.get(actors[0].thread.remote(), timeout=20)
    finally:
        set_in_registry("_SILENT_SECONDS", registry._SILENT_SECONDS)
    assert group.run(total, timeout=30) == [6, 6, 6]


def test_a_registry_that_the_release_left_running_is_not_used(actors):
    released = start(name=NAMESPACE, namespace=registry.NAMESPACE)
    try:
        assert kc.create_collective_group(actors, "gloo").run(total) == [6, 6, 6]
    finally:
        ray.kill(released)


def test_the_registry_ends_after_its_last_group(actors):
    group = kc.create_collective_group(actors, "gloo")
    set_in_registry("_IDLE_SECONDS", 1.5)
    kc.destroy_collective_group(group)
    wait_for(lambda: registry.find() is None, "the registry to end", 20)


def test_actors_leave_their_groups_when_the_registry_dies(actors):
    group = kc.create_collective_group(actors, "gloo")
    ray.kill(registry.find())
    wait_for(lambda: inside(actors, traces) == [0, 0, 0], "the actors to leave", 20)
    with pytest.raises(kc.GroupUnavailable):
        group.run(total)
    assert kc.create_collective_group(actors, "gloo").run(total) == [6, 6, 6]


def test_the_example_runs(address):
    example = Path(__file__).parents[2] / "examples" / "plain_ray.py"
    environment = {**os.environ, "RAY_ADDRESS": address}
    output = subprocess.check_output([sys.executable, example], env=environment, text=True)
    assert {
        "total: [10, 10]",
        "largest: [4, 4]",
        "caught: rank 1 raised ValueError: bad batch",
        "total again: [10, 10]",
    } <= set(output.splitlines())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("beside_gloo", [False, True])
def test_nccl_sums_on_the_gpus_and_recovers_from_an_exception(address, beside_gloo):
    def on_gpu(ctx, failing=None):
        if ctx.rank == failing:
            raise KeyError("bad batch")
        tensor = torch.tensor([ctx.rank + 1], device=ctx.device)
        dist.all_reduce(tensor, group=ctx.group)
        return tensor.item()

    actors = [start(num_gpus=1) for _ in range(2)]
    try:
        if beside_gloo:
            kc.create_collective_group(actors, "gloo")
        group = kc.create_collective_group(actors, "nccl")
        assert group.run(on_gpu) == [3, 3]
        with pytest.raises(kc.RankError, match="bad batch"):
            group.run(on_gpu, 1)
        assert group.run(on_gpu, timeout=120) == [3, 3]
    finally:
        kc.destroy_all_collective_groups()
        for actor in actors:
            ray.kill(actor)
