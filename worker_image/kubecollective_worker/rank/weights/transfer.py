"""The collectives of one update on a link."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.rank.weights.plan import Message, Piece
from kubecollective_worker.rank.weights.waiting import watching
from kubecollective_worker.values.exchange import ValueExchange

T = TypeVar("T")
#: The parts of this rank's tensors that a piece is read from, or written to.
Views = Callable[[Piece], list[torch.Tensor]]
#: Fills a buffer with a message.
Fetch = Callable[[Message, torch.Tensor], None]
#: A view, and the same values in a message.
_Copy = tuple[torch.Tensor, torch.Tensor]

#: One is filled or emptied while the other is on the link.
_BUCKETS = 2
_MAX_RUNNING = 8
TAG = 0x6B77  # keeps these messages apart from the user's own
_EARLY = [backend for backend in backends.ALL if backend.returns_early]


class _Running(NamedTuple):
    """A message that is on the link."""

    wait: Callable[[], None]
    #: Those that a receiver makes once it has arrived.
    copies: list[_Copy]
    #: The one that it is in, if any.
    buckets: list[torch.Tensor]

    def finish(self) -> list[torch.Tensor]:
        """Returns the buckets, which are then free."""
        self.wait()
        with torch.inference_mode():  # Outside it, a model that was made in it cannot be changed.
            for tensor, in_message in self.copies:
                tensor.copy_(in_message)
        return self.buckets


class Transfer:
    """Every rank of the link calls the same methods, in the same order."""

    def __init__(self, link: Any) -> None:
        if not isinstance(link, dist.ProcessGroup):
            hint = ". Only a sender with gather_over may pass None" if link is None else ""
            raise TypeError(
                f"the link must be a process group, from ctx.link(name), not {link!r}{hint}"
            )
        self._link, self._exchange = link, ValueExchange(link)
        self.rank = self._exchange.rank
        #: With its index, so that it equals that of a tensor.
        self.device = torch.empty(0, device=self._exchange.device).device

    def all_gather(self, value: T) -> list[T]:
        with self._checked():  # As bytes, or each of its objects would be searched for arrays.
            pickles = self._exchange.all_gather("an update of weights", pickle.dumps(value))
        loaded = {each: pickle.loads(each) for each in set(pickles)}
        return [loaded[each] for each in pickles]

    def confirm(self, token: int, prepare: Callable[[], T]) -> T:
        """Return only if `prepare` has succeeded on every rank, and all before this has arrived.

        An aborted NCCL collective ends without its data, and not always with an error. So each rank
        must see from every other the `token`, a number that no old buffer can hold.
        """
        with self._checked():
            prepared, tokens = self._exchange.agree("weights", prepare, lambda _: token)
        if set(tokens) != {token}:
            raise dist.DistBackendError("the link broke during an update of weights")
        return prepared

    def allocate(self, messages: Sequence[Message]) -> list[torch.Tensor]:
        size = max((message.size for message in messages), default=0)
        return [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in range(_BUCKETS)]

    def move(
        self,
        messages: Sequence[Message],
        receivers: Sequence[int],
        buckets: Sequence[torch.Tensor],
        views: Views,
        fetch: Fetch | None = None,
    ) -> None:
        """Carry the messages to the receivers. Those from outside the link come from `fetch`.

        A broadcast also reaches the other senders, which drop it. Gloo's root sends log2(ranks)
        copies of one, so to no more receivers than that, it is better to send directly.
        """
        few = len(receivers) <= (self._link.size() - 1).bit_length()
        direct = few and bool(backends.named("gloo").implementations(self._link))
        receives, free = self.rank in receivers, list(buckets)
        running: deque[_Running] = deque()
        with watching(self._link) as watch:
            for message in messages:
                sends = message.source.sender == self.rank
                if direct and not (sends or receives):
                    continue
                holds = sends and message.source.holder is None
                own = [views(piece) if holds or receives else [] for piece in message.pieces]
                in_place = self._lies_as_sent(message, own[0])
                while len(running) == _MAX_RUNNING or not (in_place or free):
                    free += running.popleft().finish()
                if in_place:
                    used, data = [], _as_bytes(own[0][0])
                    copies = [(tied, own[0][0]) for tied in own[0][1:]]
                else:
                    used = [free.pop()]
                    data, copies = used[0][: message.size], pair_up(message, own, used[0])
                while sends and copies:
                    tensor, in_message = copies.pop()
                    in_message.copy_(tensor)
                if fetch and sends and not holds:
                    fetch(message, data)
                works = self._begin(data, message.source.sender, receivers if direct else None)
                running.append(_Running(watch(works), copies, used))
            while running:
                running.popleft().finish()

    def _lies_as_sent(self, message: Message, own: list[torch.Tensor]) -> bool:
        """Whether the model's own memory can serve as the message, with no bucket."""
        if len(message.pieces) > 1 or not own:
            return False
        same = own[0].dtype == message.pieces[0].dtype and own[0].device == self.device
        return bool(same and own[0].is_contiguous())

    def _begin(self, data: torch.Tensor, sender: int, only_to: Sequence[int] | None) -> list[Any]:
        if only_to is None:
            options = dist.BroadcastOptions()
            # `ray` would run it on a Python thread, which costs more than the overlap saves.
            options.rootRank, options.asyncOp = sender, self._link.name() != "ray"
            return [self._link.broadcast([data], options)]
        if sender == self.rank:
            return [self._link.send([data], receiver, TAG) for receiver in only_to]
        return [self._link.recv([data], sender, TAG)]

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        """A failure of NCCL replaces whatever error its missing data has caused."""
        try:
            yield
        finally:
            for backend in _EARLY:
                if error := backend.error(self._link):
                    raise dist.DistBackendError(f"the link failed in an update of weights: {error}")


def pair_up(message: Message, own: list[list[torch.Tensor]], bucket: torch.Tensor) -> list[_Copy]:
    """Each view of each piece, beside that piece's place in the bucket."""
    return [
        (tensor, bucket[piece.start : piece.end].view(piece.dtype).view(piece.block.shape))
        for piece, tensors in zip(message.pieces, own, strict=True)
        for tensor in tensors
    ]


def _as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """`view(-1)` may keep the stride of a single element, and then no other dtype can view it."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
