"""Measures what real Ray costs its driver: for each call, for each actor, and to connect."""

import asyncio
import statistics
import time

import psutil
import ray

from bench.coordinator.targets import RayCost
from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.coordinator.actor_runtime import RayNode
from kubecollective_worker.coordinator.ray_runtime import RayRuntime
from kubecollective_worker.rank.actor import Rank

_ACTORS, _BURST, _ROUNDS = 4, 16, 200
_WAITING_ACTORS = 300
_SETTLE_SECONDS = 3


def measure() -> RayCost:
    before = _resident_bytes()
    with ray.init(
        "local",
        num_cpus=_ACTORS,
        object_store_memory=100 * MIB,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
    ):
        call_seconds = asyncio.run(_seconds_for_a_call())
        return RayCost(call_seconds, _resident_bytes() - before, _bytes_for_an_actor())


async def _seconds_for_a_call() -> float:
    """Calls real relays that have nothing to do, in bursts, as the coordinator does."""
    node = RayNode(ray.get_runtime_context().get_node_id(), "", "", started=0)
    relays = [RayRuntime().start_relay(node, [], 0) for _ in range(_ACTORS)]
    times = []
    for _ in range(_ROUNDS):
        start = time.process_time()
        await asyncio.gather(*(relays[index % _ACTORS].printed({}) for index in range(_BURST)))
        times.append((time.process_time() - start) / _BURST)
    return statistics.median(times)


def _bytes_for_an_actor() -> int:
    """These actors wait for a resource that no node has, since so many would not fit on a host."""
    waiting = ray.remote(Rank).options(resources={"absent": 1}, enable_task_events=False)
    handles, sizes = [], []
    for _ in range(2):  # The first round uses up the memory that the process had free.
        handles += [waiting.remote(None) for _ in range(_WAITING_ACTORS)]
        time.sleep(_SETTLE_SECONDS)
        sizes.append(_resident_bytes())
    return (sizes[1] - sizes[0]) // _WAITING_ACTORS


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
