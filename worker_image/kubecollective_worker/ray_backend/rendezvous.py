"""Forms a group: finds out who shares a pod, connects each pod, and joins the pods through Ray."""

import contextlib
import json
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from . import segment
from .admission import Reception, Ticket, enter
from .collectives import Collectives
from .layout import Layout
from .leaders import Leaders
from .pod import Pod
from .postman import Postman
from .roster import Roster, name_ranks

LOCALITY_VARIABLE = "KUBECOLLECTIVE_LOCALITY"

# Publishes this rank's JSON value for a step, and returns every rank's.
Swap = Callable[[str, Any], list[Any]]


class Membership(NamedTuple):
    """One rank's working parts."""

    layout: Layout
    roster: Roster
    counters: memoryview
    postman: Postman
    collectives: Collectives


def swap_through(store: Any, rank: int, world_size: int, timeout: timedelta) -> Swap:
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    # torch uses the same prefix again after destroy_process_group, so old keys may be there.
    formation = store.add(f"ray/formations/{rank}", 1)

    def swap(step: str, value: Any) -> list[Any]:
        keys = [f"ray/{formation}/{step}/{each}" for each in range(world_size)]
        store.set(keys[rank], json.dumps(value))
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            if late := [each for each, key in enumerate(keys) if not store.check([key])]:
                raise RuntimeError(f"Timed out: {name_ranks(late)} did not join.") from error
            raise
        return [json.loads(each) for each in store.multi_get(keys)]

    return swap


def locality() -> str:
    """Equal for processes that have the same kernel, network namespace, /dev/shm and user."""
    parts = [
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        os.stat("/proc/self/ns/net").st_ino,
        os.stat(segment.DIRECTORY).st_dev,
        os.getuid(),
        os.environ.get(LOCALITY_VARIABLE, ""),
    ]
    return "/".join(map(str, parts))


def join(swap: Swap, rank: int, timeout: float) -> Membership:
    with contextlib.ExitStack() as undo:
        with contextlib.closing(Reception(timeout)) as reception:
            cards = swap("cards", [locality(), *reception.ticket])
            layout = Layout([card[0] for card in cards], rank)
            ranks, relayed = layout.neighbours, layout.relayed
            ticket = Ticket(*cards[ranks[0]][1:])
            own, problem = None, None
            try:
                if layout.index:
                    premises, readers = enter(ticket, ranks, layout.index, relayed, timeout)
                else:
                    if relayed:
                        from .relay import own_line

                        own = own_line(timeout)
                        own.actor.attach.remote(ticket, ranks, timeout)
                    premises, readers = reception.host(ranks, relayed)
                for reader in readers:
                    undo.callback(reader.close)
            except Exception as error:  # every rank must hear of it, or they would wait
                problem = _describe(rank, layout, error)

        outcomes = swap("outcomes", {"problem": problem, "relay": own and own.name})
        if problems := [outcome["problem"] for outcome in outcomes if outcome["problem"]]:
            raise RuntimeError(f"The ray backend cannot form its group: {problems[0]}.")
        undo.pop_all()

    gateway = None
    if own:
        from .gateway import Gateway

        addresses = [(outcomes[pod[0]]["relay"], cards[pod[0]][1]) for pod in layout.pods]
        gateway = Gateway(layout, premises, readers[1], addresses)
    roster = Roster(rank, timeout)
    machine = cards[rank][0].split("/")[0]
    nearby = [each for each in layout.pods if cards[each[0]][0].startswith(machine)]
    pod = Pod(premises, roster, busy=sum(len(each) + relayed for each in nearby))
    postman = Postman(layout, roster, premises, readers[0], gateway)
    leaders = Leaders(layout, roster, postman) if gateway else None
    return Membership(
        layout, roster, pod.counters, postman, Collectives(layout, roster, pod, leaders)
    )


def _describe(rank: int, layout: Layout, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"rank {rank} timed out while connecting {name_ranks(layout.neighbours)}"
    if isinstance(error, ConnectionError) and layout.relayed and not layout.index:
        return f"rank {rank} needs Ray to reach the other pods; set RAY_ADDRESS ({error})"
    return f"rank {rank}: {str(error).rstrip('.')}"
