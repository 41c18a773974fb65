"""One rank's part in forming, verifying and leaving a process group."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker import ray_backend
from kubecollective_worker.network import interface_variables
from kubecollective_worker.protocol import Verification
from kubecollective_worker.rank import progress, sockets, verification
from kubecollective_worker.rank.errors import FormationError
from kubecollective_worker.rank.standalone import Standalone, sever_all_others
from kubecollective_worker.seat import Address, Seat

#: The store listens before its address is published, so a longer wait cannot help.
_CONNECT = timedelta(seconds=5)


def bind_device(seat: Seat) -> Any:
    """Make the rank's GPU current on this thread, and return it, or the CPU."""
    if seat.gpu is not None and torch.cuda.is_available():
        if seat.gpu >= (count := torch.cuda.device_count()):
            raise FormationError("NoCUDA", f"it needs GPU {seat.gpu}, but sees only {count}")
        torch.cuda.set_device(seat.gpu)
        return torch.device("cuda", seat.gpu)
    if seat.backend == "nccl":
        raise FormationError("NoCUDA", f"NCCL needs CUDA: {_why_no_cuda()}")
    return torch.device("cpu")


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error)
    return "the rank was given no GPU"


class Communicator:
    """Serves one epoch. Rank 0 calls `open_store`; then all call `join` and `verify`.

    It makes torch's default process group, or with `standalone`, one that lives beside it. Ask a
    standalone group itself for its `rank()`: `dist.get_rank(group)` goes by the default group.
    """

    def __init__(self, seat: Seat, *, standalone: bool = False) -> None:
        self.seat = seat
        #: The process group, from `join` until `leave`.
        self.group: Any = None
        self._standalone = Standalone() if standalone else None
        self.device = bind_device(seat)
        self._store: Any = None
        self._master: Address | None = None
        self._join_seconds = 0.0
        for name, value in interface_variables(seat.host).items():
            os.environ.setdefault(name, value)

    def open_store(self) -> Address:
        """Listen on a free port. It is held from here on, so nobody can take it in between."""
        self._store = dist.TCPStore(self.seat.host, 0, is_master=True, wait_for_workers=False)
        return Address(self.seat.host, self._store.port)

    def join(self, master: Address, timeout: float) -> None:
        """`timeout` is torch's own, for this and for each later collective."""
        seat, start = self.seat, time.perf_counter()
        self._master = master
        if self._store is None:
            self._store = dist.TCPStore(master.host, master.port, timeout=_CONNECT)
        self._store.set_timeout(timedelta(seconds=timeout))
        ray_backend.register()
        store = dist.PrefixStore(f"{seat.role}/{seat.epoch}", self._store)
        if self._standalone:
            self._standalone.connect(seat, store, self.device, timedelta(seconds=timeout))
            self.group = self._standalone.group
        else:
            dist.init_process_group(
                seat.backend,
                store=store,
                rank=seat.rank,
                world_size=seat.world_size,
                timeout=timedelta(seconds=timeout),
                # With a device, NCCL connects now, and not in the user's first collective.
                device_id=self.device if seat.backend == "nccl" else None,
            )
            self.group = dist.group.WORLD
        self._join_seconds = time.perf_counter() - start

    def verify(self, measure: bool) -> Verification | None:
        device = self.device if self.seat.backend == "nccl" else torch.device("cpu")
        start = time.perf_counter()
        verification.check_values(self.group, device, self.seat.epoch)
        if not measure:
            return None
        first = self._join_seconds + time.perf_counter() - start
        measured = verification.measure(self.group, device, first)
        if device.type == "cuda":
            torch.cuda.empty_cache()
        return measured

    def sever(self) -> None:
        """Make all that waits on a peer raise. Any thread may call this. It cannot free NCCL."""
        if self._standalone:
            self._standalone.sever()
        else:
            sever_all_others()
        if self._master:
            sockets.shut_connections_to(self._master)

    def leave(self) -> None:
        self.group = self._store = None
        if self._standalone:
            self._standalone.close()
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        # A failed init leaves this at 1, and the next one would then wait under the wrong name.
        dist.distributed_c10d._world.group_count = 0
        progress.retire()
