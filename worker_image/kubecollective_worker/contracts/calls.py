"""The messages of one call.

    client --Call--> coordinator --Request--> each rank
    client <--CallResult-- coordinator <--RankOutcome, with a Reply-- each rank

Whatever a user made travels as bytes. Only clients and ranks unpickle it, never the coordinator.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

#: Only the same minor version of Python can run the bytecode in a pickle.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Call:
    """What a client asks the ranks of one role to run."""

    #: Pickled `(function or method name, args, kwargs)`.
    payload: bytes
    #: The caller's own code: by digest, a zip of each top-level module or package.
    code: Mapping[str, bytes] = field(default_factory=dict)
    #: None for all ranks.
    rank: int | None = None
    #: Seconds from now, so time in the queue counts.
    timeout: float | None = None
    #: The call is refused if ranks lost their state after this epoch. None accepts any state.
    seen_epoch: int | None = None
    #: The version of Python that the payload needs. Empty if any will do.
    python: str = PYTHON
    #: How long an interrupted rank may take to come back before it counts as blocked.
    unwind_seconds: float = 2.0
    #: For one role's part of a multi-role call: that call's id, and all of its roles.
    multi_role_id: str = ""
    roles: tuple[str, ...] = ()
    #: The name of a built-in call, which runs in place of the payload's function.
    builtin: str = ""
    #: The version of Python that will read the results.
    caller_python: str = PYTHON
    #: Pickles the payload again, with source in place of bytecode. It stays in the client.
    repack: Callable[[], bytes] | None = None
    #: The payload's `pickling.ray_references.References`. They never leave the client's queue.
    references: Any = None

    @property
    def size(self) -> int:
        return len(self.payload) + sum(map(len, self.code.values()))


@dataclass(frozen=True)
class Request:
    """What one rank is sent for a call."""

    payload: bytes
    digests: frozenset[str]
    #: Empty when the ranks are known to hold all of `digests`.
    code: Mapping[str, bytes]
    #: The rank holds a larger result back. See `sequencing.large_results`.
    max_result_bytes: int
    #: Run nothing, but go on waiting for the GPU work of the call before, and give its result.
    resume: bool = False
    #: As `Call.builtin`.
    builtin: str = ""
    #: The same on all the call's ranks, in all its roles, and for no other call.
    call_id: str = ""
    #: As `Call.caller_python`.
    caller_python: str = PYTHON
    #: First reset the DDP and FSDP2 models, as an earlier call has left one `mid_step`.
    reset_models: bool = False
    #: With `resume`: forget the result that was held back, and return it if it now fits.
    release: bool = False

    @property
    def size(self) -> int:
        return len(self.payload) + sum(map(len, self.code.values()))


@dataclass(frozen=True)
class RankException:
    """An exception on one rank."""

    #: Its type and message.
    summary: str
    traceback: str
    #: Empty if it cannot be pickled.
    pickled: bytes = b""
    #: It is only the effect of another rank's failure, as a closed connection is.
    peer_error: bool = False
    #: It came out of torch.distributed, and leaves the communicator's state unknown.
    distributed: bool = False
    #: It comes from using a process group of an earlier epoch.
    lost_group: bool = False
    #: It comes from reading a key that `ctx.state` does not have.
    missing_state: bool = False
    #: If it is a `CommandFailed`, its code.
    exit_code: int | None = None


class OptimizerSteps(NamedTuple):
    """How many steps one rank's optimizers have begun and ended in a call."""

    call_id: str = ""
    begun: int = 0
    ended: int = 0


def stepped_unevenly(ranks: Collection[OptimizerSteps]) -> bool:
    """Whether a call has left some of these ranks' optimizers behind, or inside a step.

    If it has not reached them all, then none has come through a collective to its step.
    """
    if len(ranks) < 2 or len({each.call_id for each in ranks}) > 1:
        return False
    return len({count for each in ranks for count in (each.begun, each.ended)}) > 1


@dataclass(frozen=True)
class Keeping:
    """What becomes of a role's process groups, and of their models, from one epoch to the next."""

    #: Whether the role's backend and torch can keep them.
    possible: bool = False
    #: Whether this epoch has those of the last.
    kept: bool = False
    #: Whether they were given up because only some ranks had stepped their optimizer.
    uneven_steps: bool = False


@dataclass(frozen=True)
class Reply:
    """The function's result or exception on one rank. It has neither if it was interrupted."""

    #: Empty while the outcome says `gpu_busy`: the result is not to be trusted yet.
    result: bytes | None = None
    raised: RankException | None = None
    #: The names of the process groups that the rank belongs to.
    groups: tuple[str, ...] = ()
    #: How many process groups the rank has seen made. torch names the next one by this count.
    groups_made: int = 0
    #: The call has failed, and left a DDP or FSDP2 model inside its forward or backward pass.
    mid_step: bool = False
    #: The size of a result that the rank holds back. `result` is then empty.
    held_bytes: int = 0
    steps: OptimizerSteps = field(default_factory=OptimizerSteps)


class ResultKind(str, Enum):
    """How a call ended. `client.packing` turns each kind but DONE into an exception."""

    DONE = "done"
    RAISED = "raised"
    REFORMED = "reformed"
    UNAVAILABLE = "unavailable"
    TIMED_OUT = "timed-out"
    REFUSED = "refused"


@dataclass(frozen=True)
class CallResult:
    """How a call ended on all its ranks together, for the client."""

    kind: ResultKind
    message: str = ""
    #: The rank to blame.
    rank: int | None = None
    traceback: str = ""
    #: Pickles. For DONE, the results in rank order. For RAISED, the exception, if there is one.
    values: tuple[bytes, ...] = ()
    #: As `RankException.exit_code`, for the coordinator, which does not unpickle the exception.
    exit_code: int | None = None


@dataclass(frozen=True)
class OutputChunk:
    """A piece of one rank's output. Pieces may overlap: `offset` counts from the call's start."""

    offset: int = 0
    data: bytes = b""


class Run(NamedTuple):
    """The latest operations of one rank in one sequence, as far back as one call began them all."""

    #: A route of sends and receives, or () for the group's collectives.
    sequence: tuple[int, ...]
    call: str
    #: The position of the first, and that after the last.
    start: int
    end: int


class Tally(NamedTuple):
    """All that one rank has begun on one process group. `process_groups.ledger` keeps it."""

    #: How many members the group has.
    size: int
    #: Whether the call used the group, which must then have nothing unpaired when the call ends.
    used: bool = False
    collectives: int = 0
    #: A checksum of which call began each collective. It is the same on all members.
    collective_origins: int = 0
    #: A checksum to which a send adds what its receive takes away. The members' add up to 0.
    messages: int = 0
    #: As `messages`, but only if the same call began the send and its receive.
    message_origins: int = 0
    #: For naming a rank: by route, this call's sends less its receives. None if they are many.
    routes: Mapping[int, int] | None = None
    #: It is `used` only by threads of the call that have ended. Their peers may still be running.
    by_threads: bool = False
    #: On a subgroup that threads use. They can show a wrong pairing while the sums do not add up.
    runs: tuple[Run, ...] = ()
    #: `collectives` may lack some, because this torch has no hooks.
    partial: bool = False

    @property
    def empty(self) -> bool:
        return not (self.used or self.collectives or self.messages or self.message_origins)


class LinkUse(NamedTuple):
    """What one rank began on a link during a call."""

    name: str
    epoch: int
    role: str
    #: Within the role.
    rank: int
    tally: Tally
    #: Whether the call left an operation that has not ended.
    unfinished: bool = False


@dataclass(frozen=True)
class RankOutcome:
    """How a call ended on one rank, and which operations it began there."""

    #: What the rank's executor returned. None if the call was refused or interrupted around it.
    reply: Any
    #: The end of what the call printed.
    printed: OutputChunk = OutputChunk()
    #: The operations that the call entered, by process group. Groups that it left alone are absent.
    entered: Mapping[str, int] = field(default_factory=dict)
    #: Whether the call took a link to another role.
    linked: bool = False
    #: The groups of `entered` in which an operation may still be under way, among those whose
    #: collectives no tally counts.
    unfinished: frozenset[str] = frozenset()
    #: False if the rank cannot tell which those are, because nothing counts its collectives.
    counted: bool = True
    #: The function has ended, but not the work that it queued on the GPU. See `Request.resume`.
    gpu_busy: bool = False
    #: By process group, for those of the role on which the rank has begun anything in this epoch.
    tallies: Mapping[str, Tally] = field(default_factory=dict)
    #: One for each link that the rank is in.
    links: tuple[LinkUse, ...] = ()
    #: Whether the call has left a thread, or a pool's job, that has not ended.
    threads_left: bool = False
