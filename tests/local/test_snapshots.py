"""Snapshots in `kc.local`: real agents, and ranks and pods that are killed at random moments."""

import random
import time

import pytest
import torch

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import first_process_above, ready_spares, send_signal
from tests.snapshot_runs import Run, Step, compare

RECOVERY = {"maxRestarts": 100, "shrinkAfterSeconds": 0, "snapshots": {"memory": "64Mi"}}


def start(run, *checkpoints, copies=2, **fields):
    role = {"replicas": 2, "command": run.command(*checkpoints), **fields}
    recovery = RECOVERY | {"snapshots": {"memory": "64Mi", "copies": copies}}
    return kc.local({"workers": [role], "recovery": recovery}, timeout=240)


@pytest.mark.parametrize(
    "kind", ["fsdp random", pytest.param("ddp random wide", marks=pytest.mark.slow)]
)
def test_a_job_is_the_same_bit_for_bit_after_ranks_and_pods_are_killed(tmp_path, kind):
    run, chance = Run(tmp_path, kind), random.Random(kind)
    with start(run, preload=True) as group:
        ranks = run.with_snapshot()
        for whole_pod in (False, True, False):
            time.sleep(chance.random())
            pid = chance.choice(ranks).pid
            send_signal("KILL", first_process_above(group, pid) if whole_pod else pid)
            ranks = run.with_snapshot(ranks[0].attempt)
        progress = wait_for(lambda: group.status().progress, "the progress")
        assert 0 < progress.snapshot_step <= progress.step
    assert len(run.redone()) == 3
    run.compare(world_size=2)


@pytest.mark.slow
def test_a_drain_and_growing_back_lose_no_step_even_with_one_copy(tmp_path):
    run = Run(tmp_path, "fsdp")
    with start(run, copies=1, minReplicas=1) as group:
        before = run.with_snapshot(world_size=2)
        send_signal("TERM", first_process_above(group, before[0].pid))
        smaller = run.with_snapshot(before[0].attempt, world_size=1)
        run.with_snapshot(smaller[0].attempt, world_size=2)
        assert group.status().restarts == 0
    assert run.redone() == [0, 0]
    run.compare(world_size=2, exact=False)


@pytest.mark.slow
def test_a_spare_holds_the_copy_of_a_lone_pod_and_goes_on_from_it(tmp_path):
    run = Run(tmp_path, "ddp random")
    with start(run, replicas=1, spares=1) as group:
        ready_spares(group, 1)
        (seen,) = run.with_snapshot()
        wait_for(lambda: run.with_snapshot()[0].snapshot_step > seen.number, "another snapshot")
        send_signal("KILL", first_process_above(group, seen.pid))
        run.with_snapshot(seen.attempt)
    assert len(run.redone()) == 1
    run.compare(world_size=1)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        pytest.param("snapshot_job.py", "ddp random", marks=pytest.mark.slow),
        ("snapshot_trainer.py", "transformers"),
        ("snapshot_trainer.py", "lightning"),
    ],
)
def test_a_killed_job_goes_on_and_one_that_is_stopped_writes_a_checkpoint(tmp_path, script, kind):
    run = Run(tmp_path, kind, script)
    with start(run, str(tmp_path / "saved")):
        ranks = run.with_snapshot()
        wait_for(lambda: (run.steps()[-1].snapshot_step or 0) > 15, "the second epoch")
        send_signal("KILL", ranks[1].pid)
        run.with_snapshot(ranks[0].attempt)
    assert len(run.redone()) == 1
    run.compare(world_size=2)
    last = run.steps()[-1].number
    if kind == "lightning":
        assert torch.load(tmp_path / "log.ckpt", weights_only=False)["global_step"] == last
    else:
        saved = {"transformers": f"log-output/checkpoint-{last}/trainer_state.json"}
        assert (tmp_path / saved.get(kind, f"saved/step-{last:08}/.metadata")).exists()


def test_a_warm_group_gets_back_what_it_has_lost_until_it_is_reset():
    def train(ctx, steps):
        import torch

        if "state" not in ctx.state:
            torch.manual_seed(0)
            model = ctx.state["model"] = torch.nn.Linear(4, 4)
            ctx.state["state"] = kc.State(model=model)
        made = []
        for step in ctx.state["state"].steps(steps):
            ctx.state["model"].bias.data += torch.rand(4) + ctx.rank
            made.append(step)
        return made, ctx.state["model"].bias.tolist()

    def after_reforming(steps):
        with pytest.raises(kc.GroupReformed):
            group.run(train, steps, timeout=120)
        return group.run(train, steps, timeout=120)

    with kc.local({"workers": [{"replicas": 2}], "recovery": RECOVERY}, timeout=240) as group:
        assert [made for made, _ in group.run(train, 3)] == [[0, 1, 2]] * 2
        epoch = group.status().epoch
        send_signal("KILL", group.rank(1).run(lambda ctx: __import__("os").getpid()))
        wait_for(lambda: group.status().epoch > epoch, "the next epoch")
        resumed = after_reforming(5)
        assert [made for made, _ in resumed] == [[3, 4]] * 2
        group.reset()
        assert group.run(train, 5, timeout=120) == [([0, 1, 2, 3, 4], bias) for _, bias in resumed]


@pytest.mark.parametrize("exact", [True, False])
def test_other_weights_would_be_caught(exact):
    step = Step(1, 0, 2, 7, 5, None, 123, [0.5])
    compare([step], [step], exact)
    with pytest.raises(AssertionError):
        compare([step._replace(checksum=124, some_weights=[0.501])], [step], exact)
