"""The c10d `Backend` that C++ gets when it asks a `RayProcessGroup` for a device's backend.

torch calls a group's own methods for nearly everything, but its hooks and the `torch.ops.c10d`
operators go to a registered `Backend`. This one forwards every collective to the group.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_FORWARDED = """
    all_gather_single all_gather_single_coalesced all_to_all_single allgather allgather_coalesced
    allreduce allreduce_coalesced alltoall barrier broadcast gather gather_single
    recv recv_anysource reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    scatter send
"""


class _DeviceBackend(torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    def __init__(self, group: Any) -> None:
        super().__init__(group.rank(), group.size())
        self.group = weakref.proxy(group)

    def getBackendName(self) -> str:
        return "ray"


def _forwarder(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.group, name)(*args)


for _name in _FORWARDED.split():
    setattr(_DeviceBackend, _name, _forwarder(_name))


def attach(group: Any) -> Any:
    """Register a backend with the group and return it, for the group to keep alive."""
    try:
        backend = _DeviceBackend(group)
    except TypeError:
        return None  # this torch takes no Backend written in Python, and its hooks need none
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return backend
