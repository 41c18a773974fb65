"""All-reduces for ever. A rank injects the fault that the file `fault-RANK` names, once."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def save_and_exit(*_):
    time.sleep(1)
    print("saved a checkpoint")
    sys.exit(0)


def hang():
    time.sleep(600)


subprocess.Popen(["sleep", "98765"], start_new_session=True)
dist.init_process_group(os.environ["KUBECOLLECTIVE_BACKEND"])
Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"restart {os.environ['TORCHELASTIC_RESTART_COUNT']} total {total.item()}")
fault = Path(f"fault-{dist.get_rank()}")
while True:
    if fault.exists() and (words := fault.read_text().split()):
        fault.unlink()
        if words == ["hang"]:
            hang()
        elif words == ["await-sigterm"]:
            signal.signal(signal.SIGTERM, save_and_exit)
            print("awaiting SIGTERM")
            time.sleep(600)
        print("giving up")
        sys.exit(int(words[0]))
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
