"""The links of one rank. The probe's threads form and end them, and the user's code takes them."""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kubecollective_worker import torchrun
from kubecollective_worker.rank import verification
from kubecollective_worker.rank.communicator import Communicator
from kubecollective_worker.seat import Address, Rendezvous, Seat


@dataclass
class _Link:
    communicator: Communicator
    #: Set once the link is verified.
    rendezvous: Rendezvous | None = None
    reserved: socket.socket | None = None


class Links:
    def __init__(self) -> None:
        #: What the running call last got for each link that it asked for.
        self._taken: dict[str, _Link] = {}
        self._links: dict[str, _Link] = {}
        self._ended: dict[str, int] = {}
        self._own: set[str] = set()
        self._changed = threading.Condition()

    def answers(self) -> dict[str, Callable[..., object]]:
        steps: dict[str, Callable[..., object]] = {
            "open_link": self._open,
            "join_link": self._join,
            "end_link": self.end,
        }
        return {name: functools.partial(_reporting, step) for name, step in steps.items()}

    def belong_to(self, names: list[str]) -> None:
        self._own = set(names)

    def begin_call(self, ended: Mapping[str, int]) -> None:
        """A call never gets a link that was over before it began, even if that news is late."""
        self._taken = {}
        for name, epoch in ended.items():
            self.end(name, epoch)

    def get(self, name: str) -> tuple[Any, Rendezvous]:
        """The link's process group and rendezvous. If it is forming again, wait for it."""
        if name not in self._own:
            known = ", ".join(sorted(self._own)) or "none"
            raise LookupError(f"this rank is not in a link named {name!r}. Its links: {known}")
        with self._changed:
            while (link := self._links.get(name)) is None or link.rendezvous is None:
                self._changed.wait()
            self._taken[name] = link
            return link.communicator.group, link.rendezvous

    @property
    def used(self) -> bool:
        return bool(self._taken)

    def settle(self) -> None:
        """NCCL returns before it has sent anything, and an abort ends its work without an error."""
        for name, link in self._taken.items():
            if link.communicator.seat.backend == "nccl":
                verification.synchronize(link.communicator.device)
                if self._links.get(name) is not link:
                    raise RuntimeError(f"a peer is gone: the link {name!r} broke during this call")

    def end(self, name: str, epoch: int) -> None:
        with self._changed:
            self._ended[name] = max(epoch, self._ended.get(name, 0))
            link = self._links.get(name)
            if link is None or link.communicator.seat.epoch > epoch:
                return
            del self._links[name]
        _close(link)

    def _open(self, seat: dict[str, Any]) -> tuple[int, int]:
        """The port of the link's store, and another one, reserved for the user's own."""
        link = self._link(Seat(**seat))
        link.reserved = torchrun.reserve_port(seat["host"])
        return link.communicator.open_store().port, link.reserved.getsockname()[1]

    def _join(
        self, fields: dict[str, Any], master: tuple[str, int, int], offset: int, timeout: float
    ) -> None:
        seat, (host, port, own_port) = Seat(**fields), master
        link = self._link(seat)
        try:
            link.communicator.join(Address(host, port), timeout)
            link.communicator.verify(measure=False)
        finally:
            if self._links.get(seat.role) is not link:  # It was ended before it had connected.
                _close(link)
        with self._changed:
            link.rendezvous = Rendezvous(
                host, own_port, seat.rank, offset, seat.world_size, seat.epoch
            )
            self._changed.notify_all()

    def _link(self, seat: Seat) -> _Link:
        self.end(seat.role, seat.epoch - 1)
        with self._changed:
            if seat.epoch <= self._ended[seat.role]:
                raise RuntimeError(f"epoch {seat.epoch} is over")
            if seat.role not in self._links:
                self._links[seat.role] = _Link(Communicator(seat, standalone=True))
            return self._links[seat.role]


def _close(link: _Link) -> None:
    communicator = link.communicator
    communicator.sever()
    if communicator.seat.backend == "nccl" and communicator.group is not None:
        communicator.group.abort()
    communicator.leave()
    if link.reserved:
        link.reserved.close()


def _reporting(step: Callable[..., object], *arguments: object) -> dict[str, object]:
    try:
        return {"result": step(*arguments)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
