"""Two trainer ranks and an inference rank with a link between them, all on NCCL."""

import io
import json
import re

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective.notebook import cells
from kubecollective_worker.process_groups import models, timeouts
from tests import weights_calls
from tests.local_groups import (
    RECOVERY,
    RoleUnderTest,
    gpu_users,
    plugin,
    processes,
    send_signal,
    start_on_nccl,
)


@pytest.fixture(scope="module")
def group(rehearsal):
    spec = {
        "workers": [
            {"role": "trainer", "replicas": 2, "gpu": {"count": 1}},
            {"role": "rollout", "gpu": {"count": 1}, "defaultProcessGroup": False},
        ],
        "links": [{"name": "weights", "members": [{"role": "trainer"}, {"role": "rollout"}]}],
        "recovery": RECOVERY,
        # This is also a link's timeout, which one test waits for.
        "timeouts": {"rendezvousSeconds": 6 if rehearsal else 20},
    }
    with start_on_nccl(spec, rehearsal, host_per_rank=True) as group:
        yield group


@pytest.fixture
def trainer(group):
    return RoleUnderTest(group, "trainer")


def broadcaster():
    def share(ctx, value):
        import torch

        link = ctx.link("weights")
        weights = torch.full((100_000,), value if link.rank() == 0 else -1, device=ctx.device)
        torch.distributed.broadcast(weights, group_src=0, group=link)
        return weights.unique().tolist()

    return share


def link_delivers(group, value):
    found = group.together(dict.fromkeys(("trainer", "rollout"), broadcaster()), value, timeout=120)
    return found == {"trainer": [[value]] * 2, "rollout": [[value]]}


def wait_for_standbys(group, rank_pids):
    """The standbys' pids, once each rank has one. They start a moment after the group is Ready."""

    def standbys():
        pids = {pid for pid, title in processes(group.folder).items() if "ray::Rank" in title}
        # A process opens its probe's socket when it has imported torch.
        loaded = {int(path.stem) for path in group.folder.glob("*/run/*.sock")}
        others = pids - set(rank_pids)
        return others if len(others & loaded) == len(rank_pids) else None

    return wait_for(standbys, "the standbys' imports")


def test_the_ranks_are_verified_on_their_gpus_and_only_they_use_one(group, trainer, rehearsal):
    def describe(ctx):
        import os

        backend = ctx.group._get_backend(ctx.device).name()
        return os.getpid(), ctx.device.type, backend[:4], os.environ["NCCL_SOCKET_IFNAME"]

    ranks = group.role("trainer").run(describe) + group.role("rollout").run(describe)
    assert {rank[1:] for rank in ranks} == {("cpu" if rehearsal else "cuda", "nccl", "=lo")}
    status = group.status()
    assert (status.backend, status.verification.transport) == ("nccl", "Socket")
    assert [role.hang_detection for role in status.workers] == [True, True]
    assert [(link.backend, link.ready) for link in status.links] == [("nccl", True)]
    trainer.unharmed()

    assert len(wait_for_standbys(group, [rank[0] for rank in ranks])) == 3
    assert gpu_users(group.folder) == {rank[0] for rank in ranks}


def test_a_link_carries_weights(group):
    assert link_delivers(group, 7)


def test_a_model_arrives_whole_or_refuses_to_run(group, trainer):
    version = weights_calls.share(group, "weights", 1, dtype=None, staging="cpu")
    assert weights_calls.served(group, 1, dtype=None) == (version, True, True)
    weights_calls.kill_in_update(group, "trainer", 1, "weights", 2)
    assert weights_calls.served(group, 2) == (None, False, False)
    trainer.healed("RankDied", rank=1, notified=True)
    assert weights_calls.share(group, "weights", 3) == version + 2
    assert weights_calls.served(group, 3) == (version + 2, True, True)


def test_a_link_that_times_out_raises_and_costs_no_state(group, trainer):
    def receive(ctx):
        import torch

        weights = torch.zeros(100_000, device=ctx.device)
        torch.distributed.broadcast(weights, group_src=0, group=ctx.link("weights"))
        return weights

    rollout = RoleUnderTest(group, "rollout")
    with pytest.raises(kc.RankError, match=r"the link 'weights' failed .* timed out"):
        rollout.role.run(receive, timeout=120)
    assert link_delivers(group, 8)
    rollout.unharmed()
    trainer.unharmed()


def test_a_link_that_breaks_raises_even_if_its_group_was_kept_from_an_earlier_call(group):
    def receive(ctx):
        import torch

        weights = torch.zeros(100_000, device=ctx.device)
        torch.distributed.broadcast(weights, group_src=0, group=ctx.state["link"])
        (group_folder / "receiving").touch()
        return weights

    rollout, group_folder = RoleUnderTest(group, "rollout"), group.folder
    rollout.role.run(lambda ctx: ctx.state.update(link=ctx.link("weights")))
    receiving = rollout.role.submit(receive, timeout=120)
    wait_for((group_folder / "receiving").exists, "the broadcast to begin")
    group.role("trainer").reset()
    with pytest.raises(kc.RankError, match="what it delivered cannot be trusted"):
        receiving.result()
    rollout.role.run(lambda ctx: ctx.state.pop("link") and None)
    assert link_delivers(group, 6)
    rollout.unharmed()


@pytest.mark.parametrize("mistake", ["a tensor on the CPU", "a tensor with gaps", "a typo"])
def test_a_harmless_error_costs_no_state(trainer, mistake):
    def err(ctx, mistake):
        import torch

        tensor = torch.ones(4, 4, device=ctx.device)
        torch.distributed.all_reduce(tensor)
        if mistake == "a tensor on the CPU":
            tensor = torch.ones(4)
            tensor.left_on_the_host = True  # In a rehearsal, all tensors are on the CPU.
        torch.distributed.all_reduce(tensor[:, :2] if "gaps" in mistake else tensor)
        return tensor.summ()

    with pytest.raises(kc.RankError, match=r"device type cpu|contiguous|dense|summ"):
        trainer.role.run(err, mistake, timeout=60)
    trainer.unharmed()


def test_a_cells_variables_outlast_a_typo(trainer):
    queue = trainer.role._queue()
    cells.run(queue, "import torch\ntotal = torch.tensor(ctx.rank + 1, device=ctx.device)", 1)
    with pytest.raises(kc.RankError, match="totl"):
        cells.run(queue, "torch.distributed.all_reduce(total)\ntotl", 2, timeout=60)
    values = cells.run(queue, "torch.distributed.all_reduce(total)\ntotal", 3, timeout=60)
    assert [re.sub(", device='cuda.*'", "", text) for text in values.values()] == ["tensor(6)"] * 2
    cells.run(queue, "del total", 4)
    trainer.unharmed()


@pytest.mark.parametrize("busy_rank", [0, 1], ids=["its own GPU is busy", "another GPU is busy"])
def test_one_rank_returns_more_than_its_share(trainer, busy_rank, capsys):
    def produce(ctx):
        import time

        import torch

        ctx.state["produced"] = ctx.state.get("produced", 0) + 1
        print("producing")
        time.sleep(0.5 * (ctx.rank != busy_rank))  # Meanwhile the other's collective waits.
        total = torch.ones(1, device=ctx.device)
        torch.distributed.all_reduce(total)
        return total, b"x" * (65 * 2**20 * (ctx.rank == 0))

    results = trainer.role.run(produce, timeout=60)
    assert [(total.item(), len(data)) for total, data in results] == [(2, 65 * 2**20), (2, 0)]
    assert capsys.readouterr().out.count("producing") == 2
    assert trainer.role.run(lambda ctx: ctx.state.pop("produced")) == [1, 1]
    trainer.unharmed()


def test_a_detached_run_leaves_the_group_as_it_was(group, trainer, tmp_path):
    options = ("--role=trainer", f"--folder={tmp_path}", "--detach")
    assert "--role trainer -f" in plugin(group, "run", *options, "--", "printenv", "RANK")
    assert sorted(plugin(group, "logs", "-f").splitlines()) == ["[rank 0] 0", "[rank 1] 1"]
    trainer.unharmed()


def test_the_fabric_check_leaves_the_group_as_it_was(group, trainer):
    report = json.loads(plugin(group, "check", "--role=trainer", "--max-bytes=65536", "-o=json"))
    assert (report["backend"], report["sweep"][-1]["bytes"]) == ("nccl", 65536)
    trainer.unharmed()


def test_a_rank_at_a_prompt_is_no_hang_for_the_peer_in_its_collective(trainer, monkeypatch):
    def step(ctx):
        import torch

        total = torch.ones(1, device=ctx.device)
        if ctx.rank == 1:
            breakpoint()
        torch.distributed.all_reduce(total)
        return total.item(), ctx.group._get_backend(ctx.device).options._timeout

    wait = f"import time; time.sleep({RECOVERY['hangTimeoutSeconds'] + 2})"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{wait}\ntotal += 40\nc\n"))
    assert trainer.role.run(step, timeout=60) == [(42, timeouts.LIFTED)] * 2
    trainer.unharmed()


@pytest.mark.gpu  # tests/rehearsal has these on four ranks.
@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "send"])
def test_what_only_one_rank_began_pairs_with_no_later_call(trainer, operation):
    def stray(ctx, operation):
        import torch
        import torch.distributed as dist

        tensor = torch.tensor([100], device=ctx.device)
        (dist.recv if ctx.rank else dist.send)(tensor, 1 - ctx.rank)  # This connects the two.
        if ctx.rank == 0:
            arguments = {"all_reduce": (), "broadcast": (0,), "send": (1,)}[operation]
            getattr(dist, operation)(tensor, *arguments)

    with pytest.raises(kc.RankError, match=r"returned with(out a collective| a send)"):
        trainer.role.run(stray, operation, timeout=60)
    trainer.recovered(restarts=(0,))


def test_a_killed_rank_is_named_and_standbys_take_over(group, trainer):
    def die_midway(ctx):
        import os

        import torch

        for step in range(1000):
            if (ctx.rank, step) == (1, 20):
                os.kill(os.getpid(), 9)
            total = torch.ones(1000, device=ctx.device)
            torch.distributed.all_reduce(total)
            total.sum().item()

    rollout, verification = RoleUnderTest(group, "rollout"), group.status().verification
    waiting = wait_for_standbys(group, trainer.pids + rollout.pids)
    with pytest.raises(kc.GroupReformed, match="rank 1"):
        trainer.role.run(die_midway, timeout=60)
    trainer.healed("RankDied", rank=1, notified=True)
    assert set(RoleUnderTest(group, "trainer").pids) <= waiting
    assert group.status().verification == verification
    assert link_delivers(group, 9)
    rollout.unharmed()


@pytest.mark.parametrize(
    "skipped",
    [
        "a collective",
        # In these the other rank waits on the CPU, while NCCL connects.
        pytest.param("a subgroup's first collective", marks=pytest.mark.gpu),
        pytest.param("a first message", marks=pytest.mark.gpu),
    ],
)
def test_a_rank_that_skips_an_operation_is_named_with_its_line(trainer, skipped):
    def skip(ctx):
        import time

        import torch

        subgroup = torch.distributed.new_group() if "subgroup" in skipped else None
        if ctx.rank == 1:
            time.sleep(600)
        if "message" in skipped:
            torch.distributed.recv(torch.ones(1, device=ctx.device), 1)
        torch.distributed.all_reduce(torch.ones(1, device=ctx.device), group=subgroup)

    with pytest.raises(kc.GroupReformed, match="rank 1"):
        trainer.role.run(skip, timeout=60)
    failure = trainer.healed("Hang", rank=1, notified=True)
    assert re.search(r"enter it: rank 1 at \S*test_warm_group.py:\d+ in skip$", failure.message)


def test_a_device_side_assert_replaces_the_processes(trainer):
    def index_out_of_bounds(ctx):
        import sys

        import torch

        if ctx.rank == 1 and ctx.device.type == "cuda":
            torch.ones(1, device=ctx.device)[torch.tensor([5], device=ctx.device)]
        elif ctx.rank == 1:
            sys.modules["rehearsal_gpu"].device_side_assert()
        return "all is well"

    with pytest.raises(kc.GroupReformed, match=r"rank 1 .*device-side assert triggered"):
        trainer.role.run(index_out_of_bounds, timeout=60)
    assert "index out of bounds" in trainer.healed("DeviceFailed", rank=1, notified=True).log_tail


def test_a_link_forms_again_only_while_its_ranks_leave_their_gpus_alone(group, trainer):
    def train_then_share(ctx, share, flag):
        import os

        import torch

        done = torch.zeros(1)
        while not done.item():
            done = torch.tensor([float(os.path.exists(flag))], device=ctx.device)
            torch.distributed.all_reduce(done)
        return share(ctx, 10)

    def rollout_is_back():
        status = group.status()
        return status.ready_ranks == 3 and status.epoch > rollout.before.epoch + 1

    rollout, flag = RoleUnderTest(group, "rollout"), group.folder / "stop-training"
    training = trainer.role.submit(train_then_share, broadcaster(), str(flag), timeout=240)
    send_signal("KILL", *rollout.pids)
    wait_for(rollout_is_back, "the link's next epoch", 120)
    with pytest.raises(kc.GroupReformed):
        rollout.role.run(lambda ctx: None)
    assert rollout.role.run(lambda ctx: "it takes calls", timeout=60) == ["it takes calls"]
    assert not group.status().links[0].ready

    flag.touch()
    assert rollout.role.run(broadcaster(), 10, timeout=120) == [[10]]
    assert training.result() == [[10]] * 2
    trainer.unharmed()


def test_a_typo_costs_the_processes_and_on_formed_builds_the_model_again(trainer):
    def rebuild(ctx):
        import torch

        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        ctx.state["model"] = torch.nn.parallel.DistributedDataParallel(layers.to(ctx.device))

    def step(ctx, typo=""):
        import torch

        model = ctx.state["model"]
        model.zero_grad()
        if typo == "on one rank" and ctx.rank == 0:
            raise NameError("modle")
        if typo == "in backward":
            hook = model.module[0].bias.register_hook(lambda _: hook.remove() or 1 / 0)
        model(torch.full((4,), float(ctx.rank), device=ctx.device)).backward()
        return model.module[0].weight.grad.sum().item()

    role = trainer.role
    role.on_formed(rebuild, timeout=120)
    try:
        gradients = role.run(step, timeout=60)
        with pytest.raises(kc.RankError, match=r"modle\n.*new processes.*on_formed"):
            role.run(step, "on one rank", timeout=60)
        trainer.recovered(restarts=(0,))
        assert role.run(step, timeout=60) == gradients
        if models.SUPPORTED:
            with pytest.raises(kc.RankError, match="It failed inside a forward or backward pass"):
                role.run(step, "in backward", timeout=60)
            assert role.run(step, timeout=60) == gradients
    finally:
        role.on_formed(None)
