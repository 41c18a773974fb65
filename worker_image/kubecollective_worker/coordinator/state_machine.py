"""The coordinator's decisions: a pure function from a state and an event to the next state.

Each role is at one step of one epoch. Its `RoleRunner` does the work of that step, and sends an
event when it is done or when something breaks. Events name their epoch, so a late one changes
nothing.

    WAITING -> PREPARING -> RENDEZVOUS -> VERIFYING -> LAUNCHING -> READY -> SUCCEEDED
       ^                        EpochBroken                           |
       +------------------------ DIAGNOSING <-------------------------+-> FAILED

A link goes from WAITING through RENDEZVOUS to READY once its roles are verified, and back to
WAITING as soon as one of them is not. It never holds a role up.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kubecollective_worker.contracts.protocol import (
    NOT_RETRIED,
    WRONG_LAUNCHER,
    Desired,
    DesiredLink,
    DesiredRole,
    FailureReport,
    Step,
    VerificationReport,
)

FORMING = (Step.PREPARING, Step.RENDEZVOUS, Step.VERIFYING, Step.LAUNCHING)
LIVE = (*FORMING, Step.READY)
FINAL = (Step.SUCCEEDED, Step.FAILED, Step.STOPPING, Step.STOPPED)

LONGEST_BACKOFF = 30.0
#: A role that has been ready for this long recovers from its next failure with no back-off. A job
#: needs longer, because it is ready before its script has even imported torch.
STEADY_SECONDS = 1.0
STEADY_JOB_SECONDS = 10.0


@dataclass(frozen=True)
class RoleState:
    step: Step = Step.WAITING
    epoch: int = 0
    #: A digest of the containers of the role's members, if all have joined. Empty otherwise.
    membership: str = ""
    #: Each of them has passed a verification, though perhaps not with the others.
    checked: bool = False
    #: The membership on which a verification last passed, or a job has made a step.
    verified_on: str = ""
    #: The membership of the latest epoch.
    formed_on: str = ""
    #: The membership that was too slow, or gave wrong values. It is not tried again.
    rejected: str = ""
    #: The next formation replaces every process.
    replace_processes: bool = False
    failures_in_a_row: int = 0
    #: The end of the back-off.
    not_before: float = 0.0
    ready_since: float | None = None
    master: str = ""
    verification: VerificationReport | None = None
    #: Why the role is not ready, until it is ready again.
    failure: FailureReport | None = None


@dataclass(frozen=True)
class LinkState:
    step: Step = Step.WAITING
    epoch: int = 0
    #: The epochs of its roles when it began to form.
    role_epochs: tuple[int, ...] = ()
    failures_in_a_row: int = 0
    not_before: float = 0.0
    master: str = ""
    transport: str = ""
    #: Why its last formation failed.
    error: str = ""


@dataclass(frozen=True)
class State:
    desired: Desired | None = None
    roles: Mapping[str, RoleState] = field(default_factory=dict)
    #: The last epoch that was given to any role.
    epoch: int = 0
    #: The restarts that this coordinator has counted toward `maxRestarts`.
    counted_restarts: int = 0
    last_failure: FailureReport | None = None
    links: Mapping[str, LinkState] = field(default_factory=dict)


@dataclass(frozen=True)
class Configured:
    desired: Desired


@dataclass(frozen=True)
class MembershipChanged:
    role: str
    membership: str
    #: Nothing has failed: the role changes its size, or swaps a pod that still works.
    planned: bool = False
    checked: bool = False


@dataclass(frozen=True)
class Done:
    """The work of a step is done. For READY, that is a job's end with 0 on every rank."""

    role: str
    epoch: int
    step: Step
    master: str = ""
    verification: VerificationReport | None = None


@dataclass(frozen=True)
class EpochBroken:
    """The epoch cannot go on. The diagnosis that follows finds out whether anything failed."""

    role: str
    epoch: int


@dataclass(frozen=True)
class Diagnosed:
    """The diagnosis of a broken epoch is done. `failure` is None if nothing failed."""

    role: str
    epoch: int
    failure: FailureReport | None
    counts_as_restart: bool = False
    #: The job had made a step, which shows that its pods can work together.
    stepped: bool = False


@dataclass(frozen=True)
class Reset:
    """A user has asked for a new formation with new processes."""

    role: str


@dataclass(frozen=True)
class LinkFormed:
    link: str
    epoch: int
    master: str
    transport: str = ""


@dataclass(frozen=True)
class LinkBroken:
    """Its formation failed with `error`, or a call may have left its ranks out of step."""

    link: str
    epoch: int
    error: str = ""


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


Event = (
    Configured
    | MembershipChanged
    | Done
    | EpochBroken
    | Diagnosed
    | Reset
    | LinkFormed
    | LinkBroken
    | Tick
)


def advance(state: State, event: Event, now: float) -> State:
    if isinstance(event, Configured):
        state = _configure(state, event.desired)
    elif isinstance(event, LinkFormed | LinkBroken):
        state = _apply_to_link(state, event, now)
    elif not isinstance(event, Tick):
        state = _apply(state, event, now)
    for name in state.roles:
        state = _start_if_possible(state, name, now)
    for link in state.desired.links if state.desired else ():
        state = _update_link(state, link, now)
    return state


def restarts(state: State) -> int:
    """The restarts that count toward `maxRestarts`, with those under earlier coordinators."""
    assert state.desired
    return state.desired.max_restarts - (state.desired.charge_limit - state.counted_restarts)


def desired_role(state: State, name: str) -> DesiredRole:
    assert state.desired
    return next(role for role in state.desired.roles if role.name == name)


def _configure(state: State, desired: Desired) -> State:
    roles = {role.name: state.roles.get(role.name, RoleState()) for role in desired.roles}
    for role in desired.roles if state.desired else ():
        # What the ranks knew was about another world size, so they all start afresh.
        if role.replicas != desired_role(state, role.name).replicas and not role.chooses_members:
            roles[role.name] = replace(_reset(roles[role.name]), membership="")
    if desired.stop:
        roles = {
            name: role if role.step is Step.STOPPED else replace(role, step=Step.STOPPING)
            for name, role in roles.items()
        }
    links = {link.name: state.links.get(link.name, LinkState()) for link in desired.links}
    return replace(state, desired=desired, roles=roles, links=links)


def _reset(role: RoleState) -> RoleState:
    if role.step in FINAL:
        return role
    step = Step.DIAGNOSING if role.step is Step.DIAGNOSING else Step.WAITING
    return replace(role, step=step, replace_processes=True, not_before=0.0, rejected="")


def _apply(
    state: State, event: MembershipChanged | Done | EpochBroken | Diagnosed | Reset, now: float
) -> State:
    role = state.roles.get(event.role)
    if role is None:
        return state
    if isinstance(event, MembershipChanged):
        if role.step in LIVE and event.membership != role.membership:
            role = replace(role, step=Step.WAITING if event.planned else Step.DIAGNOSING)
        role = replace(role, membership=event.membership, checked=event.checked)
    elif isinstance(event, Reset):
        role = _reset(role)
    elif event.epoch != role.epoch:
        return state
    elif isinstance(event, EpochBroken) and role.step in LIVE:
        role = replace(role, step=Step.DIAGNOSING)
    elif isinstance(event, Diagnosed) and role.step is Step.DIAGNOSING:
        return _apply_diagnosis(state, event, now)
    elif isinstance(event, Done) and event.step is role.step:
        role = _finish_step(role, event, now)
    return _with_role(state, event.role, role)


def _finish_step(role: RoleState, done: Done, now: float) -> RoleState:
    match role.step:
        case Step.PREPARING:
            return replace(role, step=Step.RENDEZVOUS, replace_processes=False)
        case Step.RENDEZVOUS:
            return replace(role, step=Step.VERIFYING, master=done.master)
        case Step.VERIFYING:
            verification = done.verification or role.verification
            return replace(
                role, step=Step.LAUNCHING, verified_on=role.membership, verification=verification
            )
        case Step.LAUNCHING:
            master = done.master or role.master
            return replace(role, step=Step.READY, master=master, ready_since=now, failure=None)
        case Step.READY:
            return replace(role, step=Step.SUCCEEDED)
        case Step.STOPPING:
            return replace(role, step=Step.STOPPED)
    return role


def _apply_diagnosis(state: State, diagnosed: Diagnosed, now: float) -> State:
    assert state.desired
    role, failure = replace(state.roles[diagnosed.role], step=Step.WAITING), diagnosed.failure
    if diagnosed.stepped:
        role = replace(role, verified_on=role.formed_on)
    if failure is None:
        return _with_role(state, diagnosed.role, role)

    steady = STEADY_JOB_SECONDS if desired_role(state, diagnosed.role).command else STEADY_SECONDS
    was_steady = role.ready_since is not None and now - role.ready_since >= steady
    earlier = 0 if was_steady else role.failures_in_a_row
    role = replace(
        role, failure=failure, failures_in_a_row=earlier + 1, not_before=now + _backoff(earlier)
    )
    if failure.reason in NOT_RETRIED:
        role = replace(role, rejected=role.formed_on, verified_on="")
    fatal = diagnosed.counts_as_restart and (
        state.counted_restarts >= state.desired.charge_limit
        or failure.exit_code in state.desired.fail_on_exit_codes
        or failure.reason == WRONG_LAUNCHER
    )
    state = replace(_with_role(state, diagnosed.role, role), last_failure=failure)
    if not fatal:
        return replace(state, counted_restarts=state.counted_restarts + diagnosed.counts_as_restart)
    roles = {
        name: other if other.step in FINAL else replace(other, step=Step.FAILED)
        for name, other in state.roles.items()
    }
    return replace(state, roles=roles)


def _start_if_possible(state: State, name: str, now: float) -> State:
    role, epoch = state.roles[name], _next_epoch(state)
    if role.step is not Step.WAITING or role.membership in ("", role.rejected):
        return state
    if now < role.not_before or not epoch:
        return state
    step = Step.PREPARING if _needs_verification(state, name) else Step.LAUNCHING
    role = replace(
        role, step=step, epoch=epoch, master="", ready_since=None, formed_on=role.membership
    )
    return replace(_with_role(state, name, role), epoch=epoch)


def _needs_verification(state: State, name: str) -> bool:
    """A job makes its own communicator, so on the same pods there is nothing new to verify.

    On other pods that are each checked, it gets one attempt. If that makes no step, they are
    verified together.
    """
    assert state.desired
    role = state.roles[name]
    if not (desired_role(state, name).command and role.verified_on):
        return True
    first_try = role.checked and role.formed_on != role.membership
    trusted = first_try and not state.desired.min_bus_bandwidth
    return role.verified_on != role.membership and not trusted


def _apply_to_link(state: State, event: LinkFormed | LinkBroken, now: float) -> State:
    link = state.links.get(event.link)
    if link is None or link.epoch != event.epoch or link.step is Step.WAITING:
        return state
    if isinstance(event, LinkFormed):
        link = LinkState(
            Step.READY, link.epoch, link.role_epochs, master=event.master, transport=event.transport
        )
    elif event.error:
        link = LinkState(
            epoch=link.epoch,
            failures_in_a_row=link.failures_in_a_row + 1,
            not_before=now + _backoff(link.failures_in_a_row),
            error=event.error,
        )
    else:
        link = replace(link, step=Step.WAITING, master="", transport="")
    return replace(state, links={**state.links, event.link: link})


def _update_link(state: State, desired: DesiredLink, now: float) -> State:
    roles = [state.roles[member.role] for member in desired.members]
    verified = all(role.step in (Step.LAUNCHING, Step.READY) for role in roles)
    role_epochs = tuple(role.epoch for role in roles) if verified else ()
    link = state.links[desired.name]
    if link.step is not Step.WAITING and link.role_epochs != role_epochs:
        link = replace(link, step=Step.WAITING, master="", transport="")
    epoch = _next_epoch(state)
    if link.step is Step.WAITING and verified and epoch and now >= link.not_before:
        link = replace(link, step=Step.RENDEZVOUS, epoch=epoch, role_epochs=role_epochs)
    links = {**state.links, desired.name: link}
    return replace(state, links=links, epoch=max(state.epoch, link.epoch))


def _next_epoch(state: State) -> int | None:
    """The next epoch's number, or None if all that the operator has granted are used."""
    assert state.desired
    epoch = max(state.epoch + 1, state.desired.first_epoch)
    return epoch if epoch <= state.desired.epoch_limit else None


def _backoff(earlier_failures: int) -> float:
    return min(2.0 ** min(earlier_failures - 1, 10), LONGEST_BACKOFF) if earlier_failures else 0.0


def _with_role(state: State, name: str, role: RoleState) -> State:
    return replace(state, roles={**state.roles, name: role})
