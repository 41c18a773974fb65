"""Sends and receives one update of a model's weights.

1. All ranks exchange what they hold. Each makes the same plan from that, or raises the same error.
2. They note the new version and allocate memory, and confirm that all have.
3. The senders send.
4. They confirm that everything has arrived. Only then may a receiver's model run again.
"""

from __future__ import annotations

import numbers
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.contracts.ranks import name_ranks
from kubecollective_worker.rank.weights import gather, guard, tensors
from kubecollective_worker.rank.weights.plan import Entries, Plan, Source
from kubecollective_worker.rank.weights.transfer import Fetch, Transfer, Views

T = TypeVar("T")


class _Sizes(NamedTuple):
    bucket: int
    #: From this size on, a message of its own costs less than a copy into a bucket and out.
    alone: int


#: A bucket on the CPU should stay in its cache. A GPU copies fast, and needs long messages.
CPU_SIZES, GPU_SIZES = _Sizes(8 * MIB, MIB // 2), _Sizes(64 * MIB, 32 * MIB)
_MIN_BUCKET_BYTES = 4096

#: By the name of a link, the highest version that this process has begun to send or receive.
_highest: dict[str, int] = defaultdict(int)


@dataclass
class _Offer:
    """What one rank tells the others before an update."""

    sends: bool
    entries: Entries = field(default_factory=dict)
    #: Those of the ranks outside the link that it sends for, by rank in `gather_over`.
    gathered: Mapping[int, Entries] = field(default_factory=dict)
    min_version: int = 1
    bucket_bytes: int | None = None
    #: Why it cannot take part.
    problem: str = ""
    #: The first sender's is used, to confirm the steps of this update.
    token: int = 0


def send_weights(
    model: torch.nn.Module | Mapping[str, torch.Tensor],
    link: Any,
    *,
    dtype: torch.dtype | None = None,
    min_version: int = 1,
    bucket_bytes: int | None = None,
    gather_over: Any = None,
) -> int:
    """Send a model's weights to the ranks that call `receive_weights`, and return their version.

    Call it on each rank of the sending role that is in the link. The model may be plain, compiled,
    DDP, FSDP2 or tensor-parallel, or a state dict. Floating-point tensors are cast to `dtype`.

    The version is at least `min_version`, and above all that any rank of the link has seen on it.
    Each rank allocates two buckets of `bucket_bytes`.

    If ranks outside the link hold shards, give the role's process group as `gather_over`. All its
    ranks then call this, and those outside the link pass None for `link`.
    """

    def send(relay: gather.Relay | None) -> int:
        def prepare(offer: _Offer) -> tensors.Tensors:
            offer.min_version = max(offer.min_version, _integer("min_version", min_version, 0))
            if bucket_bytes is not None:
                offer.bucket_bytes = _integer("bucket_bytes", bucket_bytes, _MIN_BUCKET_BYTES)
            own = tensors.to_send(model, dtype)
            offer.gathered = relay.entries() if relay else {}
            return own

        update = _Update(link, prepare, sends=True)
        update.begin(lambda: None)
        update.move(update.own.to_read, relay.fetch if relay else None)
        return update.version

    if gather_over is None:
        return send(None)
    if link is None:
        return gather.outside_link(gather_over, lambda: tensors.to_send(model, dtype))
    return gather.inside_link(gather_over, send)


def receive_weights(
    model: torch.nn.Module, link: Any, *, staging: torch.device | str | None = None
) -> int:
    """Fill a model in place with the weights from `send_weights`, and return their version.

    If the transfer breaks, the model refuses to run until a later one has succeeded. With
    `staging`, a whole copy is first collected on that device, so that the model keeps its old
    weights instead.
    """

    def prepare(offer: _Offer) -> tensors.Tensors:
        offer.min_version = max(offer.min_version, (guard.weights_version(model) or 0) + 1)
        if staging is not None and torch.empty(0, device=staging).is_meta:
            raise ValueError('staging needs a device with memory, such as "cpu"')
        return tensors.to_fill(model)

    def allocate_copy() -> dict[str, list[torch.Tensor]]:
        sent = update.plan.entries
        return {
            name: [torch.empty(sent[name].shape, dtype=sent[name].dtype, device=staging)]
            for name in (own if staging is not None else ())
        }

    update = _Update(link, prepare, sends=False)
    own: dict[str, list[torch.Tensor]] = defaultdict(list)  # Several get what the sender has tied.
    for name, blocks in update.own.blocks.items():
        own[update.plan.entries[name].first_name] += blocks.values()
    copy = update.begin(allocate_copy)
    if copy:
        update.move(_views_of(copy))
        with guard.changing(model, update.version), torch.inference_mode():
            for name, (staged,) in copy.items():
                for tensor in own[name]:
                    tensor.copy_(staged)
            # The copies are only queued, and the model may run on another stream.
            for gpu in {
                tensor.device for each in own.values() for tensor in each if tensor.is_cuda
            }:
                torch.cuda.current_stream(gpu).synchronize()
    else:
        with guard.changing(model, update.version):
            update.move(_views_of(own))
    return update.version


class _Update:
    """Making one is the first step. `prepare` checks this rank's arguments, and fills its offer."""

    def __init__(
        self, link: Any, prepare: Callable[[_Offer], tensors.Tensors], *, sends: bool
    ) -> None:
        self._transfer = Transfer(link)
        # A link's process group is named "NAME/EPOCH".
        self._link_name = link.group_name.rpartition("/")[0]
        offer = _Offer(sends, min_version=_highest[self._link_name] + 1)
        try:
            self.own = prepare(offer)
        except Exception as error:  # The others are waiting, and must raise too.
            offer.problem = f"{type(error).__name__}: {error}"
            self._transfer.all_gather(offer)
            raise
        offer.entries, offer.token = self.own.entries, secrets.randbits(62) if sends else 0
        offers = self._transfer.all_gather(offer)
        self.plan = _plan(offers)
        self.version = max(each.min_version for each in offers)
        first = next(each for each in offers if each.sends)
        sizes = CPU_SIZES if self._transfer.device.type == "cpu" else GPU_SIZES
        self._messages = self.plan.messages(first.bucket_bytes or sizes.bucket, sizes.alone)
        self._receivers = [rank for rank, each in enumerate(offers) if not each.sends]
        self._token = first.token

    def begin(self, allocate: Callable[[], T]) -> T:
        """No weight moves before every rank has noted the version, so any survivor knows it."""
        _highest[self._link_name] = self.version
        self._buckets, allocated = self._transfer.confirm(
            self._token, lambda: (self._transfer.allocate(self._messages), allocate())
        )
        return allocated

    def move(self, views: Views, fetch: Fetch | None = None) -> None:
        self._transfer.move(self._messages, self._receivers, self._buckets, views, fetch)
        self._transfer.confirm(self._token + 1, lambda: None)


def _plan(offers: list[_Offer]) -> Plan:
    if problem := next((each.problem for each in offers if each.problem), ""):
        ranks = name_ranks(rank for rank, each in enumerate(offers) if each.problem == problem)
        raise ValueError(f"no weight has changed, because the link's {ranks} raised {problem}")
    senders = {Source(rank): each.entries for rank, each in enumerate(offers) if each.sends}
    for rank, each in enumerate(offers):  # They come last, so only what the link lacks is gathered.
        senders |= {Source(rank, holder): held for holder, held in each.gathered.items()}
    receivers = {rank: each.entries for rank, each in enumerate(offers) if not each.sends}
    if not (senders and receivers):
        missing = "receive_weights" if senders else "send_weights"
        raise ValueError(f"no rank of the link has called kc.{missing}")
    return Plan(senders, receivers)


def _views_of(wholes: Mapping[str, list[torch.Tensor]]) -> Views:
    return lambda piece: [tensors.part(whole, *piece.block) for whole in wholes[piece.name]]


def _integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
