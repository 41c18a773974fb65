"""Finds the threads that are inside a call of torch.distributed, by reading their frames.

NCCL connects its ranks in their first collective of each kind, and in their first message. Up to
torch 2.14 the flight recorder counts an operation only after that wait, which has no timeout.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from kubecollective_worker.backends.base import named_groups
from kubecollective_worker.host import threads

#: The last two are those of DDP's constructor. Those on objects pickle first, and call the others.
_OPERATIONS = re.compile(
    r"(all_gather|all_reduce|all_to_all|barrier|broadcast|gather|reduce|scatter)(?!\w*object)\w*"
    r"|i?send|i?recv|_coalescing_manager|_verify_param_shape\w*|_sync_params_and_buffers"
)
_ARGUMENTS = ("group", "process_group", "group_name")
_numbers = itertools.count(1)


def current() -> Iterator[tuple[Any, int]]:
    """The process group of each such call, and a number that no other call has."""
    import torch.distributed as dist

    for frame in threads.all_frames():
        in_torch = str(frame.f_globals.get("__name__")).startswith("torch.distributed")
        if not (in_torch and _OPERATIONS.fullmatch(frame.f_code.co_name)):
            continue
        variables = threads.local_variables(frame)
        for value in map(variables.get, _ARGUMENTS):
            group = named_groups().get(value) if isinstance(value, str) else value
            if isinstance(group, dist.ProcessGroup):
                # Kept in the frame, the number lasts exactly as long as this one call.
                yield group, variables.setdefault("kubecollective_call", next(_numbers))
