"""Makes DDP steps for ever, and has each rank append a line for each to a file that all share.

Its argument is the folder of that file. Rank 1 kills itself when `kill` appears there, and
`slow-PID` slows a process. With `deaf` there at its start, a rank ignores SIGTERM, and a thread
goes on writing while it is blocked.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

PRELOADED = "torch" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def train(folder: Path, attempt: int, device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()

    def write(kind: str) -> None:
        line = [kind, attempt, rank, size, time.time(), os.getpid(), PRELOADED]
        with (folder / "steps").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def keep_writing() -> None:
        while True:
            write("write")
            time.sleep(0.05)

    if (folder / "deaf").exists():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=keep_writing, daemon=True).start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(torch.ones(8, 256, device=device)).sum().backward()
        optimizer.step()
        write("step")
        if rank == 1 and (folder / "kill").exists():
            (folder / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1 if (folder / f"slow-{os.getpid()}").exists() else 0.02)


def as_job(folder: Path) -> None:
    backend, device = os.environ["KUBECOLLECTIVE_BACKEND"], torch.device("cpu")
    if backend == "nccl" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    train(folder, int(os.environ["KUBECOLLECTIVE_EPOCH"]), device)


def under_ray_train(folder: Path) -> None:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def on_worker() -> None:
        attempt = torch.tensor([time.time_ns()])
        dist.broadcast(attempt, 0)
        train(folder, int(attempt), torch.device("cpu"))

    TorchTrainer(
        on_worker,
        scaling_config=ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=5),
        run_config=RunConfig(
            storage_path=str(folder / "results"), failure_config=FailureConfig(-1)
        ),
    ).fit()


if __name__ == "__main__":
    (as_job if "KUBECOLLECTIVE_EPOCH" in os.environ else under_ray_train)(Path(sys.argv[1]))
