"""The kinds of fault, what each must lead to, and how they are dealt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from bench.soak.workload import STEPS

WARM, JOB = "warm", "job"

#: What the soak does from outside the ranks. No rank is to blame for any of these.
KILL_AGENT, KILL_COORDINATOR, KILL_OPERATOR = "kill agent", "kill coordinator", "kill operator"
DELETE_POD, DELETE_HEAD = "delete pod", "delete head"
REBOOT_NODE, LOSE_NODE = "reboot node", "lose node"
RESET = "reset"


@dataclass(frozen=True)
class Kind:
    name: str
    #: How many of 1,000 faults it is, for a warm group and for a job. The slow ones are rarer.
    warm: int
    job: int
    #: What a rank does, from `workload`, and how many ranks do it.
    action: str = ""
    ranks: int = 1
    #: What another rank does next.
    second_action: str = ""
    #: What the soak does from outside, after the ranks' actions if there are any.
    outside: str = ""
    #: `status.lastFailure` must have one of these reasons. Empty if any will do.
    reasons: tuple[str, ...] = ()

    @property
    def only_raises(self) -> bool:
        """Whether the rank raises, which on a warm group fails the call and not the rank."""
        return self.action in ("raise", "storage error", "send and raise")

    @property
    def only_leaves_work(self) -> bool:
        """Whether the rank returns with work unmatched, after which its call may return too."""
        return self.action.startswith("stale")

    @property
    def is_ours(self) -> bool:
        """Whether what fails is a process of ours or a part of the platform."""
        return self.action == "kill subreaper" or self.outside not in ("", RESET)

    @property
    def spares_agents_and_coordinator(self) -> bool:
        return self.outside in ("", RESET, KILL_OPERATOR)


_DIED, _HANG, _EXITED = ("RankDied",), ("Hang",), ("NonZeroExit",)
_AGENT, _COORDINATOR = ("AgentLost",), ("CoordinatorRestarted",)
KINDS = (
    Kind("raise", 246, 10, "raise", reasons=_EXITED),
    Kind("storage error", 60, 10, "storage error", reasons=_EXITED),
    Kind("exit early", 0, 4, "exit", reasons=("ExitedEarly",)),
    Kind("kill", 90, 12, "kill", reasons=_DIED),
    Kind("kill two", 20, 4, "kill", ranks=2, reasons=_DIED),
    Kind("crash", 30, 5, "crash", reasons=("RankCrashed", "RankDied")),
    Kind("stop", 8, 4, "stop", reasons=("RankStopped", "Hang")),
    Kind("skip", 25, 5, "hang", reasons=_HANG),
    Kind("wrong size", 20, 3, "wrong size", reasons=("SizeMismatch", "Hang")),
    Kind("stale send", 110, 0, "stale send"),
    Kind("stale receive", 50, 0, "stale receive"),
    Kind("stale all-reduce", 40, 0, "stale all-reduce"),
    Kind("stale thread", 40, 0, "stale thread"),
    Kind("send and raise", 60, 4, "send and raise", reasons=_EXITED),
    Kind("hang in new_group", 20, 5, "hang in new_group", reasons=_HANG),
    Kind("hang in init", 0, 5, "kill", second_action="hang", reasons=_HANG),
    Kind("hang in on_formed", 4, 0, "kill", second_action="hang", reasons=_HANG),
    Kind("kill soon after", 20, 0, "kill", second_action="kill soon", reasons=_DIED),
    Kind("kill in recovery", 15, 5, "kill", second_action="kill", reasons=_DIED),
    Kind(
        "kill agent in recovery",
        5,
        4,
        "kill",
        second_action="wait",
        outside=KILL_AGENT,
        reasons=_AGENT,
    ),
    Kind(
        "kill coordinator in recovery",
        2,
        2,
        "kill",
        second_action="wait",
        outside=KILL_COORDINATOR,
        reasons=_COORDINATOR,
    ),
    Kind("reset", 8, 0, outside=RESET),
    Kind("kill subreaper", 0, 5, "kill subreaper"),
    Kind(KILL_AGENT, 8, 5, outside=KILL_AGENT, reasons=_AGENT),
    Kind(KILL_COORDINATOR, 2, 2, outside=KILL_COORDINATOR, reasons=_COORDINATOR),
    Kind(KILL_OPERATOR, 2, 2, outside=KILL_OPERATOR),
    Kind(DELETE_POD, 4, 3, outside=DELETE_POD, reasons=("PodDeleted",)),
    Kind(DELETE_HEAD, 2, 2, outside=DELETE_HEAD, reasons=("HeadLost",)),
    Kind(REBOOT_NODE, 2, 2, outside=REBOOT_NODE),
    Kind(LOSE_NODE, 2, 2, outside=LOSE_NODE),
)
BY_NAME = {kind.name: kind for kind in KINDS}


@dataclass(frozen=True)
class Fault:
    kind: Kind
    #: `WARM` or `JOB`.
    group: str = WARM
    #: Two different ranks. One rank's action is the first one's, and so is a pod or an agent.
    ranks: tuple[int, int] = (0, 1)
    #: A rank acts before the all-reduce with this number.
    step: int = 0
    #: Its place among those that were dealt, from 1.
    number: int = 1

    @property
    def acting_ranks(self) -> tuple[int, ...]:
        return self.ranks[: self.kind.ranks] if self.kind.action else ()

    @property
    def second_rank(self) -> int:
        return self.ranks[1]

    def __str__(self) -> str:
        return f"{self.group}: {self.kind.name} (ranks {self.ranks}, step {self.step})"


def deal(
    count: int, seed: int, world_size: int, kinds: Sequence[Kind], groups: Sequence[str]
) -> list[Fault]:
    """`count` faults in random order, one group's after the other's.

    Each kind comes once if the count allows, and beyond that in proportion to its weight. Those
    that end an agent or the coordinator come in the last quarter of a group's faults, so that a
    leak in these processes has time to show.
    """
    chance = random.Random(seed)
    weights = {(group, kind): getattr(kind, group) for group in groups for kind in kinds}
    dealt = {pair: 0 for pair, weight in weights.items() if weight}
    if not dealt:
        raise ValueError(f"None of these kinds can be dealt to {' or '.join(groups)} here.")
    order = chance.sample(list(dealt), len(dealt))
    for _ in range(count):
        dealt[min(order, key=lambda pair: dealt[pair] / weights[pair])] += 1
    faults: list[Fault] = []
    for group in groups:
        deck = [kind for (to, kind), times in dealt.items() if to == group for _ in range(times)]
        chance.shuffle(deck)
        deck.sort(key=lambda kind: not kind.spares_agents_and_coordinator)
        first = min(len(deck) * 3 // 4, sum(kind.spares_agents_and_coordinator for kind in deck))
        deck[first:] = chance.sample(deck[first:], len(deck) - first)
        for kind in deck:
            one, another = chance.sample(range(world_size), 2)
            step = chance.randrange(STEPS)
            faults.append(Fault(kind, group, (one, another), step, len(faults) + 1))
    return faults
