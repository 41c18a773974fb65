"""Snapshots of a job on NCCL, and the copy from a GPU that overlaps the next step."""

import pytest

from hack import nccl
from tests.local_groups import first_process_above, send_signal, start_on_nccl
from tests.snapshot_runs import Run

RECOVERY = {"snapshots": {"memory": "256Mi"}}


def test_a_job_is_the_same_bit_for_bit_after_a_kill_and_a_drain(rehearsal, tmp_path):
    run = Run(tmp_path, "ddp random wide")
    role = {"replicas": 2, "gpu": {"count": 1}, "command": run.command()}
    spec = {"workers": [role], "recovery": RECOVERY}
    with start_on_nccl(spec, rehearsal, host_per_rank=True) as group:
        ranks = run.with_snapshot()
        send_signal("KILL", ranks[1].pid)
        ranks = run.with_snapshot(ranks[0].attempt)
        send_signal("TERM", first_process_above(group, ranks[0].pid))
        run.with_snapshot(ranks[0].attempt)
    assert run.redone()[1] == 0
    variables = nccl.torchrun_variables(2, rehearsal, host_per_rank=True)
    run.compare(world_size=2, env=variables | {"KUBECOLLECTIVE_BACKEND": "nccl"})


@pytest.fixture(scope="module")
def group(rehearsal):
    with start_on_nccl({"workers": [{"gpu": {"count": 1}}], "recovery": RECOVERY}, rehearsal) as it:
        yield it


def stage_beside_a_step(ctx, changes_early):
    """Returns whether each of two copies counts, and its values. Each step adds 1."""
    from concurrent.futures import ThreadPoolExecutor

    import torch

    from kubecollective_worker.backends import cuda
    from kubecollective_worker.rank.state.staging import Mapped, Staging
    from kubecollective_worker.snapshot_store.memory import Buffer

    weight = torch.nn.Parameter(torch.zeros(32 << 20, device=ctx.device))
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1), -torch.ones_like(weight)
    descriptor = Buffer(weight.nbytes).descriptor
    buffer, changing, results = Mapped(descriptor, writable=True), set(), []
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(buffer.pin, cuda.current()).result()
    copy = buffer.tensor(0, weight.shape, weight.dtype)
    for _ in range(2):
        staging = Staging({"weight": (copy, weight.detach())}, changing)
        weight.data.add_(1) if changes_early else optimizer.step()
        results.append((staging.finish(), copy.unique().tolist()))
    return results


def test_an_optimizer_waits_for_the_copy_that_runs_beside_its_step(group):
    assert group.run(stage_beside_a_step, False) == [[(True, [0]), (True, [1])]]


def test_a_tensor_that_changes_during_its_copy_is_caught_and_then_waited_for(group):
    ((first, second),) = group.run(stage_beside_a_step, True)
    assert not first[0] and second == (True, [1])
