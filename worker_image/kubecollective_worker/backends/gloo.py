"""Gloo: collectives over TCP, which block their caller."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from kubecollective_worker.backends.base import (
    Backend,
    GroupOptions,
    register_with,
    set_common_options,
)
from kubecollective_worker.backends.recorder import FlightRecorder
from kubecollective_worker.host import procfs, sockets

_WORKER_THREAD = "pt_gloo_runloop"
#: A thread that waits for the GIL also sleeps, so one look proves little.
_IDLE_LOOKS = 3
_EXIT_SECONDS = 10.0


class Gloo(Backend):
    """Nothing in torch frees a thread that waits in Gloo, so to abort is to shut its sockets."""

    name = "gloo"
    reconnects = True
    # Left alone, Gloo advertises whatever the hostname resolves to, which is often loopback.
    interface_variable = ("GLOO_SOCKET_IFNAME", "{}")
    recorder = FlightRecorder("gloo")

    def create_group(
        self, options: GroupOptions, on_abort: Callable[[Callable[[], None]], None]
    ) -> Any:
        import torch.distributed as dist

        gloo = dist.ProcessGroupGloo
        own = set_common_options(gloo._Options(), options)
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        with sockets.standalone_loops() as loops:
            devices = [gloo.create_device(interface=interface) for interface in interfaces]
            own._devices = devices or [gloo.create_default_device()]
        on_abort(lambda: sockets.shut_loops(loops))
        own._threads = 2 * len(own._devices)
        group = dist.ProcessGroup(options.store, options.rank, options.size)
        implementation = gloo(options.store, options.rank, options.size, own)
        register_with(group, self.name, implementation, "cpu", "cuda")
        return group

    def abort_named_groups(self) -> None:
        """Abort the default group and those made from it, even one that is still connecting."""
        sockets.shut_other_loops()

    def before_exit(self) -> None:
        """Wait until Gloo's threads have released the tensors of their last collectives.

        They do so after the caller's wait has returned, and need the GIL for it. A thread that
        asks for the GIL while Python shuts down aborts the process (pytorch issue 190489).
        `destroy_process_group` does not end the threads of a group that is still referred to.
        """
        deadline, idle_looks = time.monotonic() + _EXIT_SECONDS, 0
        workers = _worker_threads()
        while idle_looks < _IDLE_LOOKS and time.monotonic() < deadline:
            time.sleep(0.001)
            idle_looks = idle_looks + 1 if all(map(procfs.sleeps, workers)) else 0


def _worker_threads() -> set[int]:
    """The threads that run Gloo's collectives.

    An old torch, such as 2.8, gives them no name. There it is all that Python did not start.
    """
    threads = procfs.own_threads()
    named = {thread for thread, name in threads.items() if name == _WORKER_THREAD}
    if named or not sockets.gloo_loops():
        return named
    # A foreign thread is listed too, as a dummy, once it has run Python code that asked.
    started = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
    # After a fork, this thread's `native_id` may still be its parent's.
    return threads.keys() - {threading.get_native_id(), *(each.native_id for each in started)}
