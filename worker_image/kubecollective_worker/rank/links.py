"""The links of one rank. The probe's threads form and end them, and the user's code uses them."""

from __future__ import annotations

import functools
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from kubecollective_worker.contracts.calls import LinkUse
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import WRONG_VALUES
from kubecollective_worker.contracts.ranks import Address, RankInfo, Rendezvous
from kubecollective_worker.host import network
from kubecollective_worker.process_groups.communicator import Communicator
from kubecollective_worker.rank.reservation import Reservation


@dataclass
class _RankLink:
    communicator: Communicator
    #: Set once the link is verified.
    rendezvous: Rendezvous | None = None
    reserved: socket.socket | None = None
    #: Whether it was ended with an operation under way.
    aborted_in_use: bool = False
    #: Held while the thread that forms the link runs collectives on it.
    verifying: threading.Lock = field(default_factory=threading.Lock)

    def error(self) -> str:
        group = self.communicator.group
        return "" if group is None else self.communicator.backend.error(group)

    def has_unfinished(self) -> bool:
        group = self.communicator.group
        return group is not None and group.group_name in self.communicator.backend.pending()


class RankLinks:
    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        #: What the running call last got for each link that it asked for.
        self._taken: dict[str, _RankLink] = {}
        #: The links that it could use without asking, if it has kept their groups.
        self._known: dict[str, _RankLink] = {}
        #: Whether it has used any.
        self.used = False
        self._links: dict[str, _RankLink] = {}
        self._ended: dict[str, int] = {}
        self._ending: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._own: set[str] = set()
        #: This rank's role, and its number there.
        self._member = ("", 0)
        self._call_id = ""
        self._changed = threading.Condition()

    def handlers(self) -> dict[str, Callable[..., object]]:
        """The probe's handlers for the steps of a link, by name."""
        steps: dict[str, Callable[..., object]] = {
            "reserve_gpu": self._reserve_gpu,
            "release_gpu": self._reservation.release,
            "open_link": self._open,
            "join_link": self._join,
            "end_link": self.end,
        }
        return {name: functools.partial(_as_reply, step) for name, step in steps.items()}

    def belong_to(self, info: RankInfo, names: list[str]) -> None:
        self._member, self._own = (info.role, info.rank), set(names)

    def begin_call(self, call_id: str, ended: Mapping[str, int]) -> None:
        """End the links that were over before this call, in case their `end_link` comes late."""
        self._taken, self.used = {}, False
        for name, epoch in ended.items():
            self.end(name, epoch)
        with self._changed:
            self._known, self._call_id = dict(self._links), call_id
            for link in self._links.values():
                if link.rendezvous:
                    link.communicator.tracker.begin_call(call_id)

    def uses(self) -> tuple[LinkUse, ...]:
        """What the latest call has begun on each link."""
        with self._changed:
            return tuple(
                LinkUse(name, link.rendezvous.epoch, *self._member, each.tally(), each.unfinished())
                for name, link in self._links.items()
                if link.rendezvous
                for each in link.communicator.tracker.ledgers.values()
            )

    def get(self, name: str) -> tuple[Any, Rendezvous]:
        """The link's process group and rendezvous. If it is forming again, wait for it."""
        if name not in self._own:
            known = ", ".join(sorted(self._own)) or "none"
            raise LookupError(f"this rank is not in a link named {name!r}. Its links: {known}")
        while not (found := self._take(name)):
            with self._reservation.paused(), self._changed:
                self._changed.wait_for(lambda: self._verified(name))
        return found

    def check(self) -> None:
        """Raise if a link that the call used has failed without raising, as one on NCCL does."""
        while self._known:
            name, link = self._known.popitem()
            if link.aborted_in_use or (link.error() and link.has_unfinished()):
                self._taken[name], self.used = link, True
        for name in list(self._taken):
            self._check(name)

    def end(self, name: str, epoch: int) -> None:
        """Close the link, and release the GPU only when nothing of the link can run on it."""
        with self._changed:
            self._ended[name] = max(epoch, self._ended.get(name, 0))
            ending = self._ending[name]
        with ending:  # Another thread may have removed the link, and still be closing it.
            with self._changed:
                link = self._links.get(name)
                if over := link is not None and link.communicator.info.epoch <= epoch:
                    del self._links[name]
            try:
                if link and over:
                    _close(link)
            finally:
                self._reservation.release(name, epoch)

    def _verified(self, name: str) -> bool:
        return name in self._links and self._links[name].rendezvous is not None

    def _take(self, name: str) -> tuple[Any, Rendezvous] | None:
        with self._changed:
            self._check(name)
            if (link := self._links.get(name)) is None or link.rendezvous is None:
                return None
            self._known.pop(name, None)
            self._taken[name], self.used = link, True
            return link.communicator.group, link.rendezvous

    def _check(self, name: str) -> None:
        """Each failure is raised once, so that a long call can go on with the link's next group."""
        link = self._taken.get(name)
        if link is None or not link.communicator.backend.returns_early:
            return
        if self._links.get(name) is not link:
            del self._taken[name]
            problem = f"a peer is gone: the link {name!r} broke during this call"
        elif error := link.error():
            problem = f"the link {name!r} failed during this call: {error}"
        else:
            return
        raise dist.DistBackendError(f"{problem}, so what it delivered cannot be trusted")

    def _reserve_gpu(self, name: str, epoch: int) -> bool:
        reserved = self._reservation.reserve(name, epoch)
        if epoch <= self._ended.get(name, 0):  # Its `end_link` arrived first.
            self._reservation.release(name, epoch)
        return reserved

    def _open(self, info: dict[str, Any]) -> tuple[int, int]:
        """Return the port of the link's store, and another one, reserved for the user's own."""
        link = self._link(RankInfo(**info))
        link.reserved = network.bound_socket(info["host"])
        return link.communicator.open_store().port, link.reserved.getsockname()[1]

    def _join(
        self, fields: dict[str, Any], master: tuple[str, int, int], offset: int, timeout: float
    ) -> str:
        """Return the transport that the link has chosen, if its backend chooses one."""
        info, (host, port, own_port) = RankInfo(**fields), master
        link = self._link(info)
        try:
            link.communicator.join(Address(host, port), timeout)
            with link.verifying:
                if self._links.get(info.role) is not link:  # The GPU is no longer reserved.
                    raise RuntimeError(f"epoch {info.epoch} is over")
                link.communicator.verify(measure=False)
        except FormationError:
            if self._links.get(info.role) is link:
                raise
            # Our own abort left the values unwritten, and NCCL does not always report that.
            raise RuntimeError(f"epoch {info.epoch} is over") from None
        finally:
            if self._links.get(info.role) is not link:  # It was ended before it had connected.
                _close(link)
        with self._changed:
            link.communicator.tracker.begin_call(self._call_id)
            link.rendezvous = Rendezvous(
                host, own_port, info.rank, offset, info.world_size, info.epoch
            )
            self._changed.notify_all()
        self._reservation.release(info.role, info.epoch)
        return link.communicator.transport

    def _link(self, info: RankInfo) -> _RankLink:
        self.end(info.role, info.epoch - 1)
        with self._changed:
            if info.epoch <= self._ended[info.role]:
                raise RuntimeError(f"epoch {info.epoch} is over")
            if info.role not in self._links:
                communicator = Communicator(info, standalone=True, keep_process=True, link=True)
                self._links[info.role] = _RankLink(communicator)
            return self._links[info.role]


def _close(link: _RankLink) -> None:
    if link.communicator.backend.returns_early and link.rendezvous:
        link.aborted_in_use = link.has_unfinished()
    link.communicator.abort()
    with link.verifying:
        link.communicator.leave()
    if link.reserved:
        link.reserved.close()


def _as_reply(step: Callable[..., object], *arguments: object) -> dict[str, object]:
    try:
        return {"result": step(*arguments)}
    except Exception as error:
        if isinstance(error, FormationError) and error.reason == WRONG_VALUES:
            return {"error": error.message, "reason": error.reason}
        return {"error": f"{type(error).__name__}: {error}"}
