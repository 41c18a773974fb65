"""One all-reduce under Ray Train. Given a number N, rank 1 is then killed N times."""

import os
import sys
import time

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


class EventLog:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> int:
        self.lines.append(line)
        return sum(line.startswith("reduced") for line in self.lines)

    def text(self) -> str:
        return "\n".join(self.lines)


def train() -> None:
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total.item() == 2
    if torch.distributed.get_rank() == 1 and (
        ray.get(events.add.remote(f"reduced at {time.time()}")) <= kills
    ):
        time.sleep(0.5)
        ray.get(events.add.remote(f"killed at {time.time()}"))
        os.kill(os.getpid(), 9)
    torch.distributed.barrier()


kills = int(sys.argv[1]) if sys.argv[1:] else 0
ray.init()
events = ray.remote(EventLog).options(num_cpus=0).remote()
print(f"started at {time.time()}")
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path="/tmp/results", failure_config=FailureConfig(kills)),
).fit()
print(ray.get(events.text.remote()))
