"""Spares and elastic roles in `kc.local`: real Ray and torch, and pods that are process trees."""

import pytest

import kubecollective as kc
from bench.step_log import SCRIPT, StepLog
from hack.waiting import wait_for
from tests.local_groups import RECOVERY, first_process, ready_spares, send_signal


def place(ctx):
    import os

    import torch

    total = torch.tensor([ctx.rank + 1])
    torch.distributed.all_reduce(total)
    return os.getpid(), total.item(), ctx.state.setdefault("epoch", ctx.epoch)


def over_link(ctx):
    import torch

    total = torch.ones(1)
    torch.distributed.all_reduce(total, group=ctx.link("both"))
    return total.item()


def link_sums(group):
    calls = [group.role(name).submit(over_link, timeout=120) for name in ("worker", "other")]
    return [value for call in calls for value in call.result()]


def after_the_loss(role):
    with pytest.raises(kc.GroupReformed):
        role.run(place, timeout=120)
    return role.run(place, timeout=120)


def test_a_warm_role_takes_a_spare_and_its_other_ranks_keep_their_state():
    spec = {"workers": [{"replicas": 2, "spares": 1}], "recovery": RECOVERY}
    with kc.local(spec, timeout=240) as group:
        before = group.run(place)
        (spare,) = ready_spares(group, 1)
        old = group.status()
        send_signal("TERM", first_process(group, 1))
        wait_for(lambda: group.status().epoch > old.epoch, "the next epoch")
        after = after_the_loss(group)
        assert after[0] == before[0] and after[1][0] != before[1][0] and after[1][1] == 3
        status = group.wait()
        assert [pod.name for pod in status.workers[0].pods] == [old.workers[0].pods[0].name, spare]
        assert (status.restarts, status.last_failure.reason) == (0, "PodDeleted")
        assert ready_spares(group, 1) == [old.workers[0].pods[1].name]


@pytest.mark.slow
def test_a_warm_role_and_its_link_shrink_and_grow_back():
    spec = {
        "workers": [{"replicas": 2, "minReplicas": 1}, {"role": "other"}],
        "links": [{"name": "both", "members": [{"role": "worker"}, {"role": "other"}]}],
        "recovery": RECOVERY | {"shrinkAfterSeconds": 0},
    }

    def ready_with(ranks):
        def found():
            status = group.status()
            return status.phase == "Ready" and status.world_size == ranks and status

        return wait_for(found, f"a world of {ranks}", 240, 0.05)

    with kc.local(spec, timeout=240) as group:
        worker = group.role("worker")
        assert ready_with(3) and link_sums(group) == [3] * 3
        other = group.role("other").run(place)
        send_signal("TERM", first_process(worker, 1))
        assert ready_with(2).links[0].world_size == 2
        assert [total for _, total, _ in after_the_loss(worker)] == [1]
        assert link_sums(group) == [2] * 2
        assert ready_with(3).restarts == 0
        assert [total for _, total, _ in after_the_loss(worker)] == [3, 3]
        assert link_sums(group) == [3] * 3
        assert group.role("other").run(place) == other


@pytest.mark.slow
def test_a_spare_replaces_a_real_straggler_whose_pod_is_then_replaced(tmp_path):
    log = StepLog(tmp_path)
    role = {"replicas": 2, "spares": 1, "command": ["python", str(SCRIPT), str(tmp_path)]}
    spec = {"workers": [role], "recovery": {"maxRestarts": 0, "onStraggler": "Replace"}}
    with kc.local(spec, timeout=240, output=None) as group:
        first, (spare,) = log.attempt(), ready_spares(group, 1)
        kept, slow = (pod.name for pod in group.status().workers[0].pods)
        (tmp_path / f"slow-{first[1].pid}").touch()
        log.attempt(first[0].attempt, timeout=240)
        wait_for(lambda: slow not in group.status().workers[0].pod_names, "the slow pod to go", 120)
        status = group.wait()
        assert [pod.name for pod in status.workers[0].pods] == [kept, spare]
        assert status.last_failure is None and ready_spares(group, 1)
