"""Trains, and prints when its first step has ended. Arguments: KIND, KILLS and PAUSE.

KIND is torch, for plain DDP, or transformers, for its Trainer. In each of the first KILLS starts,
rank 1 kills itself PAUSE seconds after that step.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

kind, kills, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if kind == "transformers":
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

backend = os.environ.get("BENCH_BACKEND", "gloo")
device = torch.device("cpu")
if backend == "nccl" and torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
store, rank, size = next(dist.rendezvous("env://"))
# Without a new prefix, most of torchrun's restarts hang on the keys of the run before.
store = dist.PrefixStore(str(restart), store)
dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def after_step(*_: object, **__: object) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
    if rank == 1:
        print(f"reduced at {time.time()}", flush=True)
    if rank == 1 and restart < kills:
        time.sleep(pause)
        print(f"killed at {time.time()}", flush=True)
        os.kill(os.getpid(), 9)
    dist.barrier()


if kind == "transformers":

    class Callback(TrainerCallback):
        on_step_end = after_step

    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=64, n_layer=2, n_head=2)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
    arguments = TrainingArguments(
        "/dev/shm/trainer", ddp_backend=backend, max_steps=1, save_strategy="no", use_cpu=True
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Callback()]).train()
else:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 256, device=device)).sum().backward()
    optimizer.step()
    after_step()
dist.destroy_process_group()
