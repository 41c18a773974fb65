"""All-reduces for ever. A rank does what the file /tmp/order in its pod says, once."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def leave(*_):
    time.sleep(1)
    print("saved a checkpoint")
    sys.exit(0)


def dawdle():
    time.sleep(600)


subprocess.Popen(["sleep", "98765"], start_new_session=True)
dist.init_process_group(os.environ["KUBECOLLECTIVE_BACKEND"])
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"restart {os.environ['TORCHELASTIC_RESTART_COUNT']} total {total.item()}")
order = Path("/tmp/order")
while True:
    if order.exists() and (words := order.read_text().split()):
        order.unlink()
        if words == ["hang"]:
            dawdle()
        elif words == ["linger"]:
            signal.signal(signal.SIGTERM, leave)
            print("lingering")
            time.sleep(600)
        print("giving up")
        sys.exit(int(words[0]))
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
