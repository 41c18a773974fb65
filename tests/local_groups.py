"""Groups from `kc.local`, their processes, and what must hold after a fault."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

import kubecollective as kc
from hack import nccl
from hack.waiting import wait_for
from kubecollective_worker.host import procfs, subreaper

RECOVERY = {"maxRestarts": 100, "hangTimeoutSeconds": 4, "healthyAfterSeconds": 3600}


def start_on_nccl(spec, rehearsal=True, host_per_rank=False, **options):
    gpus = sum(role.get("replicas", 1) * role["gpu"]["count"] for role in spec["workers"])
    with pytest.MonkeyPatch.context() as patch:
        for name, value in nccl.variables(gpus, rehearsal, host_per_rank).items():
            patch.setenv(name, value)
        return kc.local(spec, timeout=240, **options)


def operator_pid(folder):
    return int(Path(folder, "pid").read_text())


def processes(folder):
    """By pid, the command line of each process of the group."""
    found = {}
    for pid in subreaper.descendants(operator_pid(folder)):
        with contextlib.suppress(OSError):
            if not procfs.gone(pid):
                found[pid] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
    return found


def gpu_users(folder):
    """The group's processes that have a CUDA context, without which none holds GPU memory."""
    found = set()
    for pid in processes(folder):
        with contextlib.suppress(OSError):
            if "nvidia-uvm" in Path(f"/proc/{pid}/maps").read_text():
                found.add(pid)
    return found


def send_signal(name, *pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.Signals[f"SIG{name}"])


class RoleUnderTest:
    """One role on NCCL, and how things stood before the fault."""

    def __init__(self, group, role="worker"):
        def leave_mark(ctx):
            import os

            ctx.state["mark"] = ctx.rank
            return os.getpid()

        self.group, self.role = group, group.role(role)
        self.pids = self.role.run(leave_mark, timeout=240)
        self.before = group.wait(timeout=240)
        (self._placed,) = (found for found in self.before.workers if found.role == role)

    def wait_for_failure(self, *reasons):
        """The first failure since, once it has one of these reasons."""

        def new_failure():
            failure = self.group.status().last_failure
            earlier = self.before.last_failure and self.before.last_failure.time
            return failure if failure and failure.time != earlier else None

        with contextlib.suppress(TimeoutError):
            wait_for(
                lambda: getattr(new_failure(), "reason", "") in reasons, "the failure", 60, 0.05
            )
        failure = new_failure()
        assert failure, self.group.status()
        assert failure.reason in reasons, failure
        return failure

    def healed(self, *reasons, rank, restarts=(1,), notified=False):
        failure = self.wait_for_failure(*reasons)
        if rank is not None:
            pod = [pod for pod in self._placed.pods if pod.first_rank <= rank][-1]
            assert (failure.role, failure.rank, failure.pod) == (self.role.name, rank, pod.name)
        self.replaced(restarts, notified)
        return failure

    def replaced(self, restarts=(0,), notified=False):
        """Every rank has a new process, the sum is right, and no old process is on a GPU."""
        wait_for(lambda: self._ready_after(self.before.epoch), "the next epoch", 240, 0.05)
        if not notified:
            with pytest.raises(kc.GroupReformed):
                self._sum()
        pids, totals, marks = zip(*self._sum(), strict=True)
        assert totals == (self._total,) * len(self.pids)
        assert marks == (None,) * len(self.pids)
        assert gpu_users(self.group.folder) >= set(pids)
        wait_for(lambda: all(map(procfs.gone, self.pids)), "the old processes to end")
        assert self.group.status().restarts - self.before.restarts in restarts

    def unharmed(self):
        """Every rank has its process, its state and its communicator."""
        assert self._sum() == [(pid, self._total, rank) for rank, pid in enumerate(self.pids)]
        assert self._placed in self.group.status().workers

    @property
    def _total(self):
        return sum(range(1, len(self.pids) + 1))

    def _ready_after(self, epoch):
        status = self.group.status()
        return status.phase == "Ready" and status.epoch > epoch

    def _sum(self):
        def add(ctx):
            import os

            import torch

            total = torch.tensor([ctx.rank + 1], device=ctx.device)
            torch.distributed.all_reduce(total, group=ctx.group)
            return os.getpid(), total.item(), ctx.state.get("mark")

        return self.role.run(add, timeout=120)
