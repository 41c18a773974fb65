"""Trains on two ranks, keeps its state in one of several ways, and logs each step.

Arguments: a folder, the way, ddp or fsdp, and the layers. Each layer is 12 MiB of state. With
`async_save`, a fifth is the steps between checkpoints. Each step sleeps for WAIT_SECONDS.
"""

import functools
import gc
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kubecollective as kc

folder, way, kind, layers = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
rank, started = int(os.environ["RANK"]), time.time()
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))


logs = {name: (folder / name).open("a", buffering=1) for name in ("steps", "times")}


def write(name: str, *values: object) -> None:
    logs[name].write(json.dumps([rank, os.getpid(), *values]) + "\n")


def train_one(step: int, is_saving: bool = False) -> None:
    began = time.time()
    optimizer.zero_grad()
    time.sleep(float(os.environ.get("WAIT_SECONDS", 0)))
    model(torch.ones(32, 1024)).square().mean().backward()
    optimizer.step()
    write("steps", step, began, time.time(), is_saving, started)


def is_taking_snapshot() -> bool:
    return any(thread.name == "kubecollective-snapshot" for thread in threading.enumerate())


def with_snapshots() -> None:
    for step in kc.State(model=model, optimizer=optimizer).steps():
        train_one(step, is_taking_snapshot())


def whole_state() -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(checkpoint: Path) -> None:
    dcp.load(state := whole_state(), checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def with_async_save(every: int) -> None:
    def saved() -> list[Path]:
        return sorted(file.parent for file in folder.glob("step-*/.metadata"))

    first, group, saving = 0, dist.new_group(backend="gloo"), None
    if found := saved():
        load(found[-1])
        first = int(found[-1].name.removeprefix("step-"))
    for step in itertools.count(first):
        train_one(step, bool(saving and not saving.done()))
        if (step + 1) % every == 0:
            if saving:
                saving.result()
            for old in saved()[:-1] if rank == 0 else ():
                shutil.rmtree(old)
            writer = dcp.FileSystemWriter(folder / f"step-{step + 1:08}", sync_files=False)
            saving = dcp.async_save(whole_state(), storage_writer=writer, process_group=group)


def timing_restores(lose_pod: bool) -> None:
    """Each attempt does one of three kinds of restore, in turn, and then takes snapshots.

    Only what a process does first is timed, since the second would find code and memory warm.
    """

    def timed(name: str, work: Callable[[], object]) -> None:
        gc.collect()  # A full collection takes longer than either, and may fall into any.
        dist.barrier()
        began = time.perf_counter()
        work()
        dist.barrier()
        write("times", name, time.perf_counter() - began)

    train_one(0)  # So both read into tensors that exist.
    state, saved = kc.State(model=model, optimizer=optimizer), folder / "saved"
    attempt = (folder / "times").read_text().count('"snapshot"') // size
    if not attempt:
        dcp.save(whole_state(), checkpoint_id=saved)
    elif lose_pod or attempt % 3 == 1:
        timed("restore", lambda: state.steps(0))
    elif attempt % 3 == 2:
        for file in saved.iterdir():
            with file.open() as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        timed("disk", lambda: load(saved))
    else:
        for file in saved.iterdir():
            file.read_bytes()
        timed("cache", lambda: load(saved))
    state.steps(0)  # Restores, if it has not.
    for name in ("first snapshot", "second snapshot", "snapshot"):
        next(steps := state.steps(state.step + 1))
        timed(name, functools.partial(next, steps, None))
    if lose_pod and rank == 1:
        os.kill(int(os.environ["KUBECOLLECTIVE_POD_LOG"].split("/")[2]), signal.SIGKILL)
    time.sleep(60)


if way == "torchft":  # Each rank is a replica of its own, with its own torchrun.
    import torchft  # type: ignore[import-not-found]

    def reduce(manager: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """torchft's own hook fails an assertion if the peer dies, and the state is lost with it."""
        manager.allreduce(bucket.buffer()).wait()
        (done := torch.futures.Future[torch.Tensor]()).set_result(bucket.buffer())
        return done

    torchft.DistributedDataParallel._comm_hook = staticmethod(reduce)
    rank, own = int(os.environ["REPLICA"]), torch.optim.AdamW(model.parameters())
    parts = {"model": model, "optimizer": own}
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load_state_dict=lambda state: [parts[n].load_state_dict(state[n]) for n in parts],
        state_dict=lambda: {name: part.state_dict() for name, part in parts.items()},
        min_replica_size=2,
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
    )
    model, optimizer = (
        torchft.DistributedDataParallel(manager, model),
        torchft.Optimizer(manager, own),
    )
    while True:
        train_one(manager.current_step())

store, _, size = next(dist.rendezvous("env://"))
# Without a new prefix, most of torchrun's restarts hang on the keys of the run before.
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
if kind == "fsdp":
    mesh = init_device_mesh("cpu", (size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
if way == "snapshots":
    with_snapshots()
elif way == "async_save":
    with_async_save(int(sys.argv[5]))
else:
    timing_restores(lose_pod=way == "lose-pod")
