"""Groups from `kc.local`, their processes, and what must hold after a fault."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import kubecollective as kc
from hack import nccl
from hack.waiting import wait_for
from kubecollective_worker.host import procfs, subreaper

RECOVERY = {"maxRestarts": 100, "hangTimeoutSeconds": 4, "healthyAfterSeconds": 3600}


def start_on_nccl(spec, rehearsal=True, host_per_rank=False, **options):
    gpus = sum(
        (role.get("replicas", 1) + role.get("spares", 0)) * role["gpu"]["count"]
        for role in spec["workers"]
    )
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


def preloaded(folder, script, count, running=()):
    """Wait until so many processes of a script, besides those `running`, have nothing to import."""

    def idle():
        time.sleep(0.05)
        return {
            pid
            for pid, title in processes(folder).items()
            if title.partition(" ")[2].startswith(script)
            and pid not in running
            and procfs.sleeps(pid)
        }

    def settled():
        return len(found := set.intersection(*(idle() for _ in range(10)))) == count and found

    return wait_for(settled, "the preloading", 120)


def ready_spares(group, count):
    """Wait until the first role has so many, and return their names."""

    def names():
        found = [spare.name for spare in group.status().workers[0].spares if spare.ready]
        return len(found) == count and found

    return wait_for(names, "the spares", 240)


def send_signal(name, *pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.Signals[f"SIG{name}"])


def first_process(group, rank):
    """The pid of the first process of the rank's pod."""
    log = group.rank(rank).run(lambda ctx: __import__("os").environ["KUBECOLLECTIVE_POD_LOG"])
    return int(log.split("/")[2])


def first_process_above(group, pid):
    """The first process of the container in which `pid` runs."""
    titles, found = processes(group.folder), None
    while pid in titles:
        found = (
            pid
            if titles[pid].endswith("entry.py worker") and "subreaper" not in titles[pid]
            else found
        )
        pid = procfs.parent(pid)
    return found


def plugin(group, *arguments):
    """The output of a plugin command on this group."""
    environment = os.environ | {"KUBECOLLECTIVE_LOCAL": str(group.folder)}
    command = [sys.executable, "-m", "kubecollective.plugin", arguments[0], group.name]
    return subprocess.check_output([*command, *arguments[1:]], env=environment, text=True)


def hold_the_gil_until_seen(group, rank, seconds, folder):
    """A rank holds the GIL for so long at least, and until `stacks` has shown it doing so."""

    def hold_the_gil(ctx, seconds, fifo):
        import ctypes

        libc = ctypes.PyDLL(None)
        while seconds:  # Asking for the stack cuts either wait short.
            seconds = libc.sleep(seconds)
        while (descriptor := libc.open(fifo, os.O_RDONLY)) < 0:
            pass
        os.close(descriptor)

    fifo = folder / "seen"
    os.mkfifo(fifo)
    busy = group.rank(rank).submit(hold_the_gil, seconds, bytes(fifo), timeout=60)
    wait_for(lambda: "hold_the_gil" in plugin(group, "stacks"), "the busy rank's stack")
    fifo.write_bytes(b"")
    busy.result()


def wait_until_tidy(group, rank_processes):
    """Each pod holds one agent, so many rank processes, and no file of a process that is gone."""

    def tidy(first, run_dir):
        titles, inside = processes(group.folder), subreaper.descendants(first)
        pod = {pid: titles[pid] for pid in inside if pid in titles}
        owners = {int(path.name.partition(".")[0]) for path in Path(run_dir).glob("[0-9]*")}
        return (
            sum(title.startswith("ray::Rank") for title in pod.values()) == rank_processes
            and sum(title.startswith("ray::Agent") for title in pod.values()) == 1
            and owners <= set(pod)
        )

    for pod in group.wait(timeout=240).workers[0].pods:
        first = first_process(group, pod.first_rank)
        run_dir = group.rank(pod.first_rank).run(lambda _: os.environ["KUBECOLLECTIVE_RUN_DIR"])
        wait_for(partial(tidy, first, run_dir), f"pod {pod.name} to hold nothing left over")


class RoleUnderTest:
    """A role of a local group, with its processes and status from before the fault."""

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

    def healed(self, *reasons, rank=None, pod_of=None, **expected):
        """The failure has one of these reasons and names this rank. Then as `recovered`.

        With `pod_of`, it names that rank's pod and node, and no rank.
        """
        failure = self.wait_for_failure(*reasons)
        if (inside := rank if pod_of is None else pod_of) is not None:
            pod = [pod for pod in self._placed.pods if pod.first_rank <= inside][-1]
            found = (failure.role, failure.rank, failure.pod, failure.node)
            assert found == (self.role.name, rank, pod.name, pod.node)
        self.recovered(**expected)
        return failure

    def recovered(self, lost=None, restarts=(1,), notified=False):
        """The sum is right again, and only the ranks in `lost` have new processes and no state.

        By default all have, as on NCCL. `restarts` holds the allowed rises in `status.restarts`,
        and `notified` says that the client has had its GroupReformed already.
        """
        ranks = range(len(self.pids))
        lost = ranks if lost is None else lost
        self.wait_for_next_epoch()
        if lost and not notified:
            with pytest.raises(kc.GroupReformed):
                self._sum()
        pids, totals, marks = zip(*self._sum(), strict=True)
        assert totals == (self._total,) * len(ranks)
        assert marks == tuple(None if rank in lost else rank for rank in ranks)
        if self._placed.backend == "nccl":
            assert gpu_users(self.group.folder) >= set(pids)
        wait_for(lambda: all(procfs.gone(self.pids[rank]) for rank in lost), "the old ranks to end")
        assert self.group.status().restarts - self.before.restarts in restarts

    def wait_for_next_epoch(self):
        def ready():
            status = self.group.status()
            return status.phase == "Ready" and status.epoch > self.before.epoch and status

        return wait_for(ready, "the next epoch", 240, 0.05)

    def unharmed(self):
        """Every rank has its process, its state and its communicator."""
        assert self._sum() == [(pid, self._total, rank) for rank, pid in enumerate(self.pids)]
        assert self._placed in self.group.status().workers

    @property
    def _total(self):
        return sum(range(1, len(self.pids) + 1))

    def _sum(self):
        def add(ctx):
            import os

            import torch

            total = torch.tensor([ctx.rank + 1], device=ctx.device)
            torch.distributed.all_reduce(total, group=ctx.group)
            return os.getpid(), total.item(), ctx.state.get("mark")

        return self.role.run(add, timeout=120)
