"""The parts of the status that describe a group's training: its progress, and its history."""

from pydantic import Field

from kubecollective.api.model import Model
from kubecollective.api.times import Time


class Straggler(Model):
    role: str = ""
    """The role of the rank that the others wait for."""

    rank: int = 0
    """That rank."""

    pod: str = ""
    """Its pod."""

    node: str = ""
    """That pod's node."""

    slowdown_percent: int = 0
    """How much longer it makes each step."""

    at: str | None = None
    """The line in which it spends the extra time, as `data.py:88`. Absent if none stands out, as
    with a slow GPU."""

    since: Time | None = None
    """When it was found."""

    def describe(self) -> str:
        """Return all of this as a sentence."""
        who = f"Rank {self.rank} of role {self.role}, in pod {self.pod} on node {self.node},"
        line = f" It spends the time at {self.at}." if self.at else ""
        return f"{who} makes each step {self.slowdown_percent}% longer.{line}"


class Stall(Model):
    since: Time | None = None
    """When a rank last ended a step or began a collective."""

    message: str = ""
    """The line at which each rank is."""

    stacks: str = ""
    """The ranks' stacks, with the rarest first."""


class Progress(Model):
    role: str = ""
    """The role that these figures describe: the first in the spec that has made a step."""

    time: Time | None = None
    """When they were taken."""

    step: int | None = None
    """The number of steps that are done."""

    snapshot_step: int | None = None
    """The step of the latest snapshot that all ranks know to be whole."""

    step_seconds: float | None = None
    """The median time of the latest steps."""

    waiting_percent: int | None = None
    """The share of a step in which the usual rank waits for a slower one."""

    memory: int | None = None
    """The resident memory of the rank that has the most, in bytes."""

    gpu_memory: int | None = None
    """The GPU memory that torch has reserved on the rank that has the most, in bytes."""

    goodput_percent: int | None = None
    """The share of a job's time that went into steps that were kept. Time in a queue, or
    suspended, is left out."""

    straggler: Straggler | None = None
    """The rank that the others wait for, for as long as they do."""

    stall: Stall | None = None
    """Present while no rank of a job ends a step or begins a collective."""


class Attempt(Model):
    role: str = ""
    """The role."""

    epoch: int = 0
    """Its epoch."""

    start_time: Time | None = None
    """When it began to form."""

    ready_time: Time | None = None
    """When it was ready, or its job's processes were started."""

    end_time: Time | None = None
    """When it ended."""

    outcome: str | None = None
    """`Succeeded`, `Stopped`, or the reason of the failure that ended it."""

    queued_seconds: float = 0
    """The group's `queuedSeconds` when it began."""

    from_step: int | None = None
    """The steps that were done before it, as in the checkpoint that it loaded."""

    to_step: int | None = None
    """The steps that were done when it was last seen."""

    saved_step: int | None = None
    """The last step after which it wrote something with `torch.save`."""

    saved_step_time: Time | None = None
    """When that step ended."""

    first_step_time: Time | None = None
    """When its first step began."""

    last_step_time: Time | None = None
    """When its last step ended."""

    training_seconds: float | None = None
    """The time in its steps, without the pauses between them."""


class TimeSpent(Model):
    queue: float = 0
    """Seconds in a queue, or suspended."""

    pods: float = 0
    """Seconds waiting for pods, or in a back-off."""

    formation: float = 0
    """Seconds connecting and verifying the ranks, and stopping the attempt before."""

    startup: float = 0
    """Seconds from the start of the command to its first step."""

    training: float = 0
    """Seconds in steps that were kept."""

    redone: float = 0
    """Seconds in steps that a later attempt had to do again."""

    pauses: float = 0
    """Seconds between steps, as for evaluations and checkpoints."""

    other: float = 0
    """Seconds after the last step, as in a hang, or running with no steps at all."""


class EarlierAttempts(Model):
    role: str = ""
    """The role."""

    count: int = 0
    """How many of its attempts are no longer listed."""

    end_time: Time | None = None
    """When the last of them ended."""

    seconds: TimeSpent = Field(default_factory=TimeSpent)
    """Where their time went."""


class SavedLog(Model):
    role: str = ""
    """The role."""

    epoch: int = 0
    """The attempt's epoch."""

    secret: str = ""
    """The Secret that holds the end of its output."""


class History(Model):
    start_time: Time | None = None
    """When the operator began to run this spec."""

    queued_seconds: float = 0
    """For how long it has been in a queue or suspended since then, up to `queuedSince`."""

    queued_since: Time | None = None
    """Since when it is in a queue or suspended, if it is."""

    attempts: list[Attempt] = Field(default_factory=list)
    """Each role's last ten epochs, oldest first."""

    earlier: list[EarlierAttempts] = Field(default_factory=list)
    """The sum of each role's attempts before those."""

    saved_logs: list[SavedLog] = Field(default_factory=list)
    """The attempts whose output outlives their pods."""
