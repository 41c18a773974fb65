"""A job on NCCL gives a lost pod's ranks to a preloaded spare, goes on smaller, and grows back."""

from bench.step_log import SCRIPT, StepLog
from tests.local_groups import (
    first_process_above,
    gpu_users,
    preloaded,
    ready_spares,
    send_signal,
    start_on_nccl,
)


def start(rehearsal, log, **fields):
    role = {"gpu": {"count": 1}, "command": ["python", str(SCRIPT), str(log.folder)], **fields}
    spec = {"workers": [role], "recovery": {"maxRestarts": 0, "shrinkAfterSeconds": 0}}
    return start_on_nccl(spec, rehearsal, host_per_rank=True, output=None)


def test_a_spare_waits_preloaded_and_off_its_gpu_and_then_takes_over(rehearsal, tmp_path):
    log = StepLog(tmp_path)
    with start(rehearsal, log, replicas=2, spares=1, preload=True) as group:
        before = log.attempt()
        running = {line.pid for line in before}
        (spare,) = ready_spares(group, 1)
        waiting = preloaded(group.folder, str(SCRIPT), 3, running)
        assert gpu_users(group.folder) == running
        send_signal("TERM", first_process_above(group, before[0].pid))
        after = log.attempt(before[0].attempt)
        assert all(line.preloaded and line.pid in waiting for line in after)
        assert group.wait().workers[0].pods[0].name == spare
        assert not log.overlaps()


def test_an_elastic_job_shrinks_and_grows_back_and_spends_no_restart(rehearsal, tmp_path):
    log = StepLog(tmp_path)
    with start(rehearsal, log, replicas=2, minReplicas=1) as group:
        before = log.attempt(world_size=2)
        send_signal("TERM", first_process_above(group, before[0].pid))
        smaller = log.attempt(before[0].attempt)
        assert [(line.rank, line.world_size) for line in smaller] == [(0, 1)]
        assert len(log.attempt(smaller[0].attempt)) == 2
        assert not log.overlaps()
        assert group.wait().restarts == 0
