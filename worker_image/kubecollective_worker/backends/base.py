"""The `Backend` interface: what the runtime needs from a collective library."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from kubecollective_worker.backends.recorder import Counts, FlightRecorder, Timings


@dataclass(frozen=True)
class GroupOptions:
    """One rank's arguments for a process group that is built from a store alone."""

    name: str
    store: Any
    rank: int
    size: int
    device: Any
    timeout: timedelta


class Backend(abc.ABC):
    """A collective library. The defaults describe one that runs on the CPU and blocks its caller.

    There is one instance in a process, and any thread may use it.
    """

    #: As `spec.backend` and `init_process_group` spell it.
    name: ClassVar[str]
    #: Its collectives take only tensors on the rank's GPU.
    needs_gpu: ClassVar[bool] = False
    #: A collective only queues work on the GPU, and returns before that has ended or failed.
    returns_early: ClassVar[bool] = False
    #: A receive takes only a send with the same tag.
    matches_tags: ClassVar[bool] = True
    #: Aborting its groups is safe, so the same process can join the next epoch.
    survives_abort: ClassVar[bool] = True
    #: An aborted group can get new connections, so what holds it works in the next epoch too.
    reconnects: ClassVar[bool] = False
    #: The variable that chooses its network interface, and the format that selects exactly one.
    interface_variable: ClassVar[tuple[str, str] | None] = None
    #: The environment for a warm rank, whose hangs and GPU errors the runtime itself handles.
    rank_variables: ClassVar[Mapping[str, str]] = {}
    #: The environment under which a failed collective raises, and does not end the process.
    keep_process_variables: ClassVar[Mapping[str, str]] = {}
    recorder: ClassVar[FlightRecorder] = FlightRecorder()

    def collective_device(self, own: Any) -> Any:
        """Where the runtime's own collectives put their tensors, on a rank with this device."""
        import torch

        return own if self.needs_gpu else torch.device("cpu")

    @abc.abstractmethod
    def create_group(
        self, options: GroupOptions, on_abort: Callable[[Callable[[], None]], None]
    ) -> Any:
        """Connect a process group that is independent of torch's default one.

        `on_abort` is given the function that aborts it, as early as that can work.
        """

    @abc.abstractmethod
    def abort_named_groups(self) -> None:
        """Unblock all that waits in torch's default process group, or in one made from it."""

    def implementations(self, group: Any) -> list[Any]:
        """This library's part of a process group, which may mix several: "cpu:gloo,cuda:nccl"."""
        parts = map(group._get_backend, group._device_types)
        return [part for part in parts if part.name().startswith(self.name)]

    def error(self, group: Any) -> str:
        """Why a collective of the process group failed after it had returned, or nothing."""
        return ""

    def left_group_usable(self, error: BaseException) -> bool:
        """Whether this error from torch.distributed is sure to have left the group intact."""
        return False

    def counts(self) -> Mapping[Hashable, Counts]:
        """The begun and finished collectives of each of its process groups, by an opaque key."""
        return dict(self.recorder.counts().items())

    def pending(self) -> dict[str, int]:
        """For each process group with an unfinished collective, its last finished number."""
        return self.recorder.pending()

    def timings(self, since: float) -> Timings:
        """How long its latest collectives took. It must not wait for the GPU."""
        return self.recorder.timings(since, on_gpu=self.returns_early)

    def before_exit(self) -> None:
        """Make it safe for Python to shut down while the library's threads still exist."""
        return

    def known_obstacle(self) -> str:
        """What in this process is known to keep the library from connecting, with its remedy."""
        return ""

    def trace_connections(self, file: Path) -> None:
        """Have the library log how it connects to `file`. Call it before the library is used."""
        return

    def chosen_transport(self, group: Any) -> str:
        """What all ranks of the process group have agreed to use between pods, or nothing."""
        return ""

    def transports(self) -> set[str]:
        """The networks that this process uses to reach other hosts. This ends the tracing."""
        return set()


def register_with(group: Any, name: str, implementation: Any, *device_types: str) -> None:
    """Make `implementation` serve the group's collectives on tensors of these devices."""
    import torch
    import torch.distributed as dist

    kind = dist.Backend.backend_type_map[name]
    group._set_default_backend(kind)
    for device_type in device_types:
        group._register_backend(torch.device(device_type), kind, implementation)


def set_common_options(library_options: Any, options: GroupOptions) -> Any:
    """Set the fields that Gloo's and NCCL's own options share, and return those options."""
    library_options._timeout = options.timeout
    library_options.group_name = options.name
    library_options.global_ranks_in_group = list(range(options.size))
    return library_options


def named_groups() -> dict[str, Any]:
    """torch's default process group and those made from it, by name."""
    import torch.distributed as dist

    return {name: group for group, name in dict(dist.distributed_c10d._world.pg_names).items()}
