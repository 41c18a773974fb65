"""Brings the shards of senders that are outside the link to the relay: the first one inside it.

The relay asks for one message at a time, over the senders' own process group, so that nothing
piles up there. In the end it tells the others how the update went, even if the link has broken.
A receiver that dies thus leaves no rank waiting in that group. The interrupt that follows such
a death is deferred, because it would leave the senders out of step.
"""

from __future__ import annotations

import contextlib
import pickle
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kubecollective_worker.contracts.errors import LostLink
from kubecollective_worker.rank import interrupts
from kubecollective_worker.rank.weights.plan import Entries, Message
from kubecollective_worker.rank.weights.tensors import Tensors
from kubecollective_worker.rank.weights.transfer import TAG, pair_up
from kubecollective_worker.values.exchange import ValueExchange


class _Request(NamedTuple):
    message: Message
    #: Sent back after the data, because an aborted NCCL receive may end without an error.
    token: int


class _Senders:
    """The ranks of `gather_over`. Making one is a collective."""

    def __init__(self, group: Any, *, in_link: bool) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"gather_over must be a process group, as ctx.group, not {group!r}")
        self._group, self._exchange = group, ValueExchange(group)
        self.rank = self._exchange.rank
        self.device = torch.empty(0, device=self._exchange.device).device
        _, inside = self._exchange.agree("send_weights", lambda: in_link, int)
        if not any(inside):
            raise ValueError("the link is None on every rank of gather_over")
        self.relay = inside.index(1)
        self.outside = [rank for rank, each in enumerate(inside) if not each]

    def tell(self, rank: int, value: object) -> None:
        self._exchange.send(pickle.dumps(value), rank)

    def hear(self, rank: int) -> Any:
        return pickle.loads(self._exchange.recv(rank))

    def send(self, rank: int, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._group.send([tensor], rank, TAG).wait()

    def receive(self, rank: int, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._group.recv([tensor], rank, TAG).wait()


class Relay:
    """The part of a rank that is in the link. On all but the first, it has nothing to do."""

    def __init__(self, group: Any) -> None:
        self._senders = senders = _Senders(group, in_link=True)
        outside = senders.outside if senders.rank == senders.relay else []
        #: By rank, its entries, or why it has none.
        self._heard: dict[int, Entries | str] = {rank: senders.hear(rank) for rank in outside}

    def entries(self) -> dict[int, Entries]:
        found = {}
        for rank, heard in self._heard.items():
            if isinstance(heard, str):
                raise ValueError(f"rank {rank} of gather_over raised {heard}")
            found[rank] = heard
        return found

    def fetch(self, message: Message, into: torch.Tensor) -> None:
        senders, holder, token = self._senders, message.source.holder, 1 + secrets.randbits(62)
        assert holder is not None
        same_device = into.device == senders.device
        data = into if same_device else torch.empty_like(into, device=senders.device)
        echo = torch.zeros(1, dtype=torch.int64, device=senders.device)
        senders.tell(holder, _Request(message, token))
        senders.receive(holder, data, echo)
        if int(echo) != token:
            raise dist.DistBackendError("gather_over broke during an update of weights")
        if not same_device:
            into.copy_(data)

    def report(self, version: int) -> None:
        for rank in self._heard:
            self._senders.tell(rank, version)

    def report_error(self, error: Exception) -> None:
        """As `LostLink`, a failure of the link is not taken for one of the senders' own group."""
        kind = LostLink if isinstance(error, RuntimeError) else ValueError
        cause = f"{type(error).__name__}: {error}"
        told = kind(f"rank {self._senders.rank}, which sends this rank's weights, raised {cause}")
        for rank in self._heard:
            with contextlib.suppress(RuntimeError):  # That rank's death may be the error.
                self._senders.tell(rank, told)


@interrupts.deferred()
def inside_link(group: Any, update: Callable[[Relay], int]) -> int:
    """Returns the version, as `update` does."""
    relay = Relay(group)
    try:
        version = update(relay)
    except Exception as error:
        relay.report_error(error)
        raise
    relay.report(version)
    return version


@interrupts.deferred()
def outside_link(group: Any, prepare: Callable[[], Tensors]) -> int:
    """Answers the relay's requests, and returns the version."""
    senders = _Senders(group, in_link=False)
    try:
        own = prepare()
    except Exception as error:  # The others are waiting, and must raise too.
        senders.tell(senders.relay, f"{type(error).__name__}: {error}")
        senders.hear(senders.relay)
        raise
    senders.tell(senders.relay, own.entries)
    bucket = torch.empty(0, dtype=torch.uint8, device=senders.device)
    while isinstance(heard := senders.hear(senders.relay), _Request):
        message, echo = heard.message, torch.tensor([heard.token], device=senders.device)
        if len(bucket) < message.size:
            bucket = bucket.new_empty(message.size)
        for tensor, in_message in pair_up(message, [*map(own.to_read, message.pieces)], bucket):
            in_message.copy_(tensor)
        senders.send(senders.relay, bucket[: message.size], echo)
    if isinstance(heard, Exception):
        raise heard
    return int(heard)
