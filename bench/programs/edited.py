"""A script that uses transformers. It prints when its imports have ended, and which edit it is."""

import os
import time

import torch  # noqa: F401
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

print(f"edit 0 on rank {os.environ['RANK']} at {time.time()}", flush=True)
