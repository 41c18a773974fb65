"""Finds a thread that waits for other ranks to create a process group with it.

The flight recorder knows nothing of a group that does not exist yet, so this reads the threads'
frames. That finds the call however the script has imported it, and leaves torch as it is.
"""

from __future__ import annotations

import os
import time
from types import FrameType

from torch.distributed import distributed_c10d as c10d

from kubecollective_worker.contracts.heartbeat import Join
from kubecollective_worker.host import threads

#: torch's functions that wait, each with the name under which users call it.
_CALLS = {
    "init_process_group": "init_process_group",
    "_new_group_with_tag": "new_group",
    "split_group": "split_group",
}


def groups_begun() -> int:
    """How many groups this process has begun to create. All ranks count the same ones."""
    return int(c10d._world.group_count)


def current() -> Join | None:
    """The call that some thread is in. Its time counts from when this first saw it."""
    for frame in threads.all_frames():
        if frame.f_globals is vars(c10d) and frame.f_code.co_name in _CALLS:
            return _describe(frame)
    return None


def _describe(frame: FrameType) -> Join | None:
    call, now = _CALLS[frame.f_code.co_name], time.monotonic()
    variables = threads.local_variables(frame)
    # Kept in the frame, the time lasts exactly as long as this one call.
    seconds = now - variables.setdefault("kubecollective_first_seen", now)
    if call == "init_process_group":
        size = variables["world_size"]
        size = size if size and size > 0 else int(os.environ.get("WORLD_SIZE", 0))
        return Join(call, 1, list(range(size)), seconds)
    if "group_name" not in variables:  # It has not been counted yet.
        return None
    # With a device, NCCL splits the parent's communicator, which takes all of the parent's ranks.
    splits = call == "split_group" or variables.get("device_id") is not None
    members = range(c10d.get_world_size()) if splits else variables["ranks"]
    return Join(call, groups_begun(), list(members), seconds)
