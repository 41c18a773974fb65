"""NCCL: collectives that are queued on the GPU.

torch has two implementations under this name: the first up to 2.14, and `nccl2` from 2.15. In both,
a watchdog thread notices a timeout or a lost peer, and by default ends the process. If it is told
to abort only the communicator, the stuck kernel ends without its data, and whoever waited for the
GPU goes on without an error. Only `get_error` then tells.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from kubecollective_worker.backends import blocked_calls, error_text
from kubecollective_worker.backends.base import (
    Backend,
    GroupOptions,
    named_groups,
    register_with,
    set_common_options,
)
from kubecollective_worker.backends.recorder import FlightRecorder
from kubecollective_worker.host import environment, rdma

#: NCCL logs each connection. Those inside a host go "via SHM", or "via P2P" of other kinds.
_BETWEEN_HOSTS = re.compile(r" via (?:NET/([^/\n]+)/|P2P/(MNNVL))")


class Nccl(Backend):
    name = "nccl"
    needs_gpu = True
    returns_early = True
    matches_tags = False
    # torch calls its abort experimental, and destroying a communicator can hang. nccl2 can
    # revoke a communicator and reconfigure its group, but we have never run that on a GPU.
    survives_abort = False
    # Without the "=", NCCL takes every interface whose name begins so.
    interface_variable = ("NCCL_SOCKET_IFNAME", "={}")
    # All three are for torch's first implementation.
    rank_variables: ClassVar[Mapping[str, str]] = {
        # A second watchdog would end the process eight minutes after any of its groups failed.
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        # The first would end it on a device-side assert, before that can be reported.
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        # It sleeps four times this long between noticing a failure and acting on it.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    }
    keep_process_variables: ClassVar[Mapping[str, str]] = {
        **rank_variables,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # abort the communicator, and nothing else
    }
    recorder = FlightRecorder("nccl", "nccl2")

    def __init__(self) -> None:
        self._trace: Path | None = None
        self._tracing = contextlib.ExitStack()

    def create_group(
        self, options: GroupOptions, on_abort: Callable[[Callable[[], None]], None]
    ) -> Any:
        import torch.distributed as dist

        own = set_common_options(dist.ProcessGroupNCCL.Options(), options)
        implementation = dist.ProcessGroupNCCL(options.store, options.rank, options.size, own)
        group = dist.ProcessGroup(options.store, options.rank, options.size)
        group.bound_device_id = options.device
        register_with(group, self.name, implementation, options.device.type)
        implementation.eager_connect_single_device(options.device)
        on_abort(implementation.abort)
        return group

    def abort_named_groups(self) -> None:
        # Newest first, as torch does it: some versions of NCCL need one order on all ranks.
        for group in reversed(named_groups().values()):
            for implementation in self.implementations(group):
                implementation.abort()

    def error(self, group: Any) -> str:
        errors = (each.get_error().name for each in self.implementations(group))
        error = next((name for name in errors if name != "SUCCESS"), "")
        if error == "TIMEOUT":
            return "an NCCL operation timed out"
        return error and f"its NCCL communicator was aborted, with {error}"

    def pending(self) -> dict[str, int]:
        """A call that is still connecting has no number in the recorder, so it gets one below 0."""
        connecting = {
            group.group_name: -2 - number
            for group, number in blocked_calls.current()
            if self.implementations(group)
        }
        return connecting | super().pending()

    def left_group_usable(self, error: BaseException) -> bool:
        """What goes wrong in transit comes later, so an error at the call is about its arguments.

        The exceptions are a communicator that has failed already, and a subgroup on Gloo.
        """
        import torch.distributed as dist

        text = str(error)
        failed = error_text.is_peer_error(text) or error_text.is_timeout(text)
        return not (failed or isinstance(error, dist.DistError))

    def known_obstacle(self) -> str:
        return rdma.locked_memory_problem()

    def trace_connections(self, file: Path) -> None:
        """Have NCCL write to `file` how it connects.

        NCCL reads these variables once, so the rank's own children need not inherit them.
        """
        if os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
            self._trace = _users_debug_file()
        elif "NCCL_DEBUG_FILE" not in os.environ:
            self._trace = file
            debug = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
            self._tracing.enter_context(environment.changed(debug | {"NCCL_DEBUG_FILE": str(file)}))

    def transports(self) -> set[str]:
        self._tracing.close()
        if not (self._trace and self._trace.is_file()):
            return set()
        found = _BETWEEN_HOSTS.findall(self._trace.read_text(errors="replace"))
        return {network or nvlink for network, nvlink in found}


def _users_debug_file() -> Path:
    """Where NCCL writes the log that the user asked for. A rank's standard output is a file."""
    pattern = os.environ.get("NCCL_DEBUG_FILE", "/proc/self/fd/1")
    host = os.uname().nodename.partition(".")[0]
    return Path(pattern.replace("%h", host).replace("%p", str(os.getpid())))
