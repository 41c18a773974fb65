"""Runs the same work against several pods at once, each through a tunnel of its own."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.transfer_bar import transfer_bar
from kubecollective.client.tunnels import Tunnel, open_tunnel
from kubecollective.errors import Error, GroupUnavailable
from kubecollective_worker.contracts.tunnels import Refused
from kubecollective_worker.host.files.stream import PeerRefused

_PODS_AT_ONCE = 8
_TICK_SECONDS = 0.2

T = TypeVar("T")


class PodTunnels:
    """The tunnels of one transfer. After a failure or Ctrl-C it cannot be used again."""

    def __init__(self, coordinator: CoordinatorClient, role: str) -> None:
        self._coordinator, self._role = coordinator, role
        self._open: set[Tunnel] = set()
        self._lock = threading.Lock()
        self._cancelled = False
        #: The bytes of files that have been moved.
        self.counted = 0

    def one_rank_each(self, only: int | None) -> Sequence[int]:
        """The first rank of each of the role's pods, or `only` that rank."""
        if only is not None:
            return [operator.index(only)]
        with self.open(0, "layout", {}) as tunnel:
            return range(0, tunnel.reply["world_size"], tunnel.reply["ranks_per_pod"])

    def count(self, size: int) -> None:
        with self._lock:
            self.counted += size

    @contextlib.contextmanager
    def open(self, rank: int, service: str, arguments: Mapping[str, Any]) -> Iterator[Tunnel]:
        """Errors within the block become this package's, and say whose they are."""
        with open_tunnel(
            self._coordinator,
            self._role,
            rank,
            service,
            arguments,
            cancelled=lambda: self._cancelled,
        ) as tunnel:
            with self._lock:
                self._open.add(tunnel)
                if self._cancelled:
                    tunnel.close()
            try:
                yield tunnel
            except PeerRefused as error:
                raise Error(f"on rank {rank}, {error}") from None
            except Refused as error:
                raise Error(str(error)) from None
            except OSError as error:
                raise GroupUnavailable(
                    f"the transfer with rank {rank} broke off, and left only whole files: {error}"
                ) from None
            finally:
                with self._lock:
                    self._open.remove(tunnel)

    def each(
        self,
        ranks: Iterable[int],
        work: Callable[[int], T],
        tick: Callable[[], None] = lambda: None,
    ) -> dict[int, T]:
        """Return the results by rank, and call `tick` meanwhile. The first error ends all."""
        with ThreadPoolExecutor(_PODS_AT_ONCE) as pool:
            try:
                futures = {rank: pool.submit(work, rank) for rank in ranks}
                running = set(futures.values())
                while running:
                    done, running = wait(running, _TICK_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    tick()
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._cancel()
                raise
        return {rank: future.result() for rank, future in futures.items()}

    def each_with_bar(
        self, ranks: Iterable[int], work: Callable[[int], T], label: str, total: int
    ) -> dict[int, T]:
        """As `each`, for work that calls `count` with `total` bytes in all."""
        with transfer_bar(label) as show:
            return self.each(ranks, work, lambda: show(self.counted, total))

    def _cancel(self) -> None:
        with self._lock:
            self._cancelled, still_open = True, list(self._open)
        for tunnel in still_open:
            tunnel.close()
