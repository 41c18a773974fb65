"""The Ray actor that receives a pod's incoming messages and puts them in the ranks' inboxes.

A rank cannot take actor calls itself: it may be a plain process, or an actor whose one thread is
inside the collective. So each leader owns a relay on its own node. It serves all of the leader's
groups, outlives them so that the next forms quickly, and dies with the leader.
"""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .descriptor_server import DescriptorEndpoint, fetch_resources
from .group_state import POLL_SECONDS
from .ipc import Bytes, ChunkMetadata, Outbox, wait_for_hang_up

_NAMESPACE = "kubecollective"
_PING_SECONDS = 0.1
# Ray sends an argument under 100 KiB inside the call, and a larger one through two object stores.
# Many small arguments cost less than half the CPU time of one large one.
_ARGUMENT_BYTES = 100_000


def _retain_heap() -> None:
    """Stop glibc from returning each call's buffers to the kernel, only to fault them in again.

    It keeps twice the largest block that the process has freed, so free a large one, untouched.
    """
    bytes(30 << 20)


class Relay:
    """The actor. It knows each group by the address of the leader's descriptor server."""

    def __init__(self) -> None:
        _retain_heap()
        self._groups: dict[str, tuple[Sequence[int], Outbox]] = {}

    def attach(self, endpoint: DescriptorEndpoint, ranks: Sequence[int], timeout: float) -> None:
        """Fetch a group's shared resources, and serve the group until its gateway ends."""
        resources, _ = fetch_resources(endpoint, ranks, len(ranks), True, timeout)
        self._groups[endpoint.address] = (ranks, Outbox(resources))

        def detach_on_hang_up() -> None:
            wait_for_hang_up(
                resources.inbox_writers[-1]
            )  # the gateway has ended, or its process has
            del self._groups[endpoint.address]

        threading.Thread(target=detach_on_hang_up, daemon=True).start()

    def deliver(self, fields: tuple[Any, ...], *parts: bytes) -> None:
        """Put one chunk in its destination's inbox, or an exit notice in every inbox."""
        if (group := self._groups.get(fields[0])) is None:
            return  # every rank here has left, and the sender is being told
        ranks, outbox = group
        metadata = ChunkMetadata(*fields[1:])
        to = metadata.destination
        for index in range(len(ranks) + 1) if to is None else [ranks.index(to)]:
            outbox.post(index, metadata, parts, lambda: None)

    def ping(self) -> set[str]:
        """The groups that are still served. Ray may not know yet that the leader is dead."""
        return set(self._groups)


class RelayClient:
    """This process's client of one relay, shared by its groups. Once `dead`, it stays so."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name = name
        self.actor = actor
        self.dead = actor is None
        self._lock = threading.Lock()
        self._ping: Any = None
        self._pinged_at = 0.0
        # When the last answered ping was sent, and the groups that the relay served then.
        self._last_pong: tuple[float, set[str]] = (0.0, set())

    def send(self, address: str, metadata: ChunkMetadata, data: Bytes = b"") -> Any:
        """Start to deliver one chunk to the group at `address`. Returns a ref for `wait_done`."""
        if self.dead or not ray.is_initialized():  # a call would then start a new cluster
            self.dead = True
            return None
        starts = range(0, len(data), _ARGUMENT_BYTES)
        parts = [bytes(data[start : start + _ARGUMENT_BYTES]) for start in starts]
        return self.actor.deliver.remote((address, *metadata), *parts)

    def wait_done(self, call: Any, seconds: float = POLL_SECONDS) -> bool:
        """Wait up to `seconds` for a call, and return whether it has succeeded or failed."""
        try:
            if call is not None:
                ray.get(call, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.RayError:
            self.dead = True
        return True

    def is_lost(self, address: str, since: float) -> bool:
        """Whether a group that was served at the time `since` is known to be gone."""
        pinged_at, served = self._last_pong
        return self.dead or (pinged_at > since and address not in served)

    def poll_liveness(self) -> None:
        """Keep `is_lost` up to date, without blocking. Call it often."""
        with self._lock:
            if self._ping is not None and self.wait_done(self._ping, 0):
                if not self.dead:
                    self._last_pong = (self._pinged_at, ray.get(self._ping))
                self._ping = None
            due = time.monotonic() > self._pinged_at + _PING_SECONDS
            if due and self._ping is None and not self.dead:
                self._pinged_at, self._ping = time.monotonic(), self.actor.ping.remote()


_lock = threading.Lock()
_own_relays: dict[
    str, RelayClient
] = {}  # by Ray's id for this process, which changes if it connects anew
_clients: dict[tuple[str, str], RelayClient] = {}


def own_relay(timeout: float) -> RelayClient:
    """The client of this process's own relay, which is started if it is not running."""
    with _lock:
        if not ray.is_initialized():
            ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
        context = ray.get_runtime_context()
        client = _own_relays.get(context.get_worker_id())
        if client is None or not _responds(client, timeout):
            _retain_heap()
            name = f"relay-{secrets.token_hex(8)}"
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
            options = ray.remote(num_cpus=0, enable_task_events=False)(Relay).options(
                name=name, namespace=_NAMESPACE, scheduling_strategy=here
            )
            client = _own_relays[context.get_worker_id()] = RelayClient(name, options.remote())
            if not _responds(client, timeout):
                raise RuntimeError(
                    "cannot start a relay actor on its Ray node. "
                    "Check that Ray's workers there can import kubecollective_worker"
                )
        return client


def connect(name: str) -> RelayClient:
    """The cached client of the relay called `name`. It is `dead` if there is no such actor."""
    with _lock:
        key = (ray.get_runtime_context().get_worker_id(), name)
        if key not in _clients or _clients[key].dead:
            for stale in [each for each, client in _clients.items() if client.dead]:
                del _clients[stale]
            try:
                actor = ray.get_actor(name, _NAMESPACE)
            except ValueError:
                actor = None
            _clients[key] = RelayClient(name, actor)
        return _clients[key]


def _responds(client: RelayClient, timeout: float) -> bool:
    return client.wait_done(client.actor.ping.remote(), timeout) and not client.dead
