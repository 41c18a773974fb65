"""Forms a group: finds the ranks that share a pod, connects them, and links the pods."""

import contextlib
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from kubecollective_worker.contracts.ranks import name_ranks

from . import segment, transport_choice
from .channel import Channel, RayChannel
from .collectives import Collectives
from .descriptor_server import DescriptorEndpoint, DescriptorServer, fetch_resources
from .gloo_channel import GlooChannel
from .group_state import GroupState
from .intra_pod import IntraPodCollectives
from .layout import Layout
from .transport import PointToPointTransport
from .transport_choice import Exchange

LOCALITY_VARIABLE = "KUBECOLLECTIVE_LOCALITY"


class GroupComponents(NamedTuple):
    """The objects that implement one rank's part of a formed group."""

    layout: Layout
    state: GroupState
    counters: memoryview
    transport: PointToPointTransport
    collectives: Collectives


class Meeting(NamedTuple):
    """How the ranks of a group that is forming tell each other things."""

    exchange: Exchange
    #: A c10d store for Gloo, which no earlier group has used.
    store: Any


def meet_in_store(store: Any, rank: int, world_size: int, timeout: timedelta) -> Meeting:
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    # torch uses the same prefix again after destroy_process_group, so old keys may be there.
    formation = store.add(f"ray/formations/{rank}", 1)

    def exchange(step: str, value: Any) -> list[Any]:
        keys = [f"ray/{formation}/{step}/{each}" for each in range(world_size)]
        store.set(keys[rank], json.dumps(value))
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            if late := [each for each, key in enumerate(keys) if not store.check([key])]:
                raise RuntimeError(f"Timed out: {name_ranks(late)} did not join.") from error
            raise
        return [json.loads(each) for each in store.multi_get(keys)]

    return Meeting(exchange, dist.PrefixStore(f"ray/{formation}/gloo", store))


def locality() -> str:
    """An id shared by processes with the same kernel, network namespace, /dev/shm and user."""
    parts = [
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        os.stat("/proc/self/ns/net").st_ino,
        os.stat(segment.DIRECTORY).st_dev,
        os.getuid(),
        os.environ.get(LOCALITY_VARIABLE, ""),
    ]
    return "/".join(map(str, parts))


def join(meeting: Meeting, rank: int, timeout: float) -> GroupComponents:
    """Form the group with the other ranks. If any rank fails to, all raise."""
    exchange = meeting.exchange
    with contextlib.ExitStack() as cleanup:
        with contextlib.closing(DescriptorServer(timeout)) as server:
            peers = exchange("peers", [locality(), *server.endpoint])
            layout = Layout([peer[0] for peer in peers], rank)
            ranks, multi_pod = layout.pod_ranks, layout.multi_pod
            endpoint = DescriptorEndpoint(*peers[ranks[0]][1:])
            relay, failure, only_ray = None, None, False
            try:
                if layout.index:
                    resources, readers = fetch_resources(
                        endpoint, ranks, layout.index, multi_pod, timeout
                    )
                else:
                    if multi_pod:
                        from .relay import own_relay

                        relay = own_relay(timeout)
                        relay.actor.attach.remote(endpoint, ranks, timeout)
                    resources, readers = server.serve(ranks, multi_pod)
                for reader in readers:
                    cleanup.callback(reader.close)
                only_ray = transport_choice.requires_ray()
            except Exception as error:  # publish it, or the other ranks would wait
                failure = _describe_failure(rank, layout, error)

        outcomes = exchange(
            "outcomes", {"failure": failure, "relay": relay and relay.name, "only_ray": only_ray}
        )
        if failures := [outcome["failure"] for outcome in outcomes if outcome["failure"]]:
            raise RuntimeError(f"The ray backend cannot form its group: {failures[0]}.")
        mesh = None
        if multi_pod and not any(outcome["only_ray"] for outcome in outcomes):
            mesh = transport_choice.connect(layout, exchange, meeting.store, timeout)
        cleanup.pop_all()

    gateway = None
    if relay:
        from .gateway import Gateway

        addresses = [(outcomes[pod[0]]["relay"], peers[pod[0]][1]) for pod in layout.pods]
        gateway = Gateway(layout, resources, readers[1], addresses)
    state = GroupState(rank, timeout)
    machine = peers[rank][0].split("/")[0]
    pods_on_machine = [each for each in layout.pods if peers[each[0]][0].startswith(machine)]
    intra_pod = IntraPodCollectives(
        resources, state, process_count=sum(len(each) + multi_pod for each in pods_on_machine)
    )
    transport = PointToPointTransport(layout, state, resources, readers[0], gateway, mesh)
    channel: Channel | None = None
    if multi_pod:
        channel = GlooChannel(layout, state, mesh) if mesh else RayChannel(layout, state, transport)
    collectives = Collectives(layout, state, intra_pod, channel)
    return GroupComponents(layout, state, intra_pod.counters, transport, collectives)


def _describe_failure(rank: int, layout: Layout, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"rank {rank} timed out while connecting {name_ranks(layout.pod_ranks)}"
    if isinstance(error, ConnectionError) and layout.multi_pod and not layout.index:
        return f"rank {rank} needs Ray to reach the other pods; set RAY_ADDRESS ({error})"
    return f"rank {rank}: {str(error).rstrip('.')}"
