"""The keeper's two ways into an actor whose class knows nothing of groups.

A step comes through `__ray_call__`, so it takes its turn among the actor's own methods. An order
cannot wait for a turn, so a thread fetches orders from the keeper. That thread also leaves the
group when the keeper has forgotten it or died.

The keeper imports this module, so torch is imported only in the actor.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray._raylet import PythonFunctionDescriptor
from ray.exceptions import ActorUnavailableError, RayError

from kubecollective_worker.contracts.errors import FormationError, Interrupted
from kubecollective_worker.plain_ray.messages import Deferred, Invitation, Message, Place

if TYPE_CHECKING:
    from kubecollective_worker.plain_ray.member import Member

_members: dict[str, Member] = {}
_registries: dict[str, Any] = {}


def is_member(_: Any, uid: str) -> bool:
    return uid in _members


def take_step(instance: Any, message: Message, registry: Any = None) -> Any:
    """The keeper's handle comes only with an invitation: Ray logs each one that it unpickles."""
    loop = _actor_loop()
    if registry is not None:
        step = partial(_enlist, instance, loop, registry, *message.args)
    else:
        step, registry = partial(_dispatch, message), _registries.get(message.uid)
    if loop is None or registry is None:
        return _outcome(step)
    _answer_later(registry, message.ticket, step)
    return Deferred()


def _actor_loop() -> asyncio.AbstractEventLoop | None:
    """An async actor's loop. `__ray_call__` runs beside it, on the thread that feeds it."""
    core = ray.get_runtime_context().worker.core_worker
    if not core.current_actor_is_asyncio():
        return None
    loop: asyncio.AbstractEventLoop
    loop, _ = core.get_event_loop(PythonFunctionDescriptor("", "__init__"), None)
    return loop


def _enlist(
    instance: Any, loop: asyncio.AbstractEventLoop | None, registry: Any, invitation: Invitation
) -> Place:
    from kubecollective_worker.plain_ray.member import Member

    for other in [member.invitation for member in list(_members.values())]:
        if other.namespace == invitation.namespace:
            if other.uid not in invitation.current:
                _quit(other.uid)
        elif other.backend == invitation.backend:
            raise FormationError(
                "AlreadyInGroup",
                f"it is in a {other.backend} group of the Ray namespace {other.namespace!r}. An "
                "actor can be in one group per backend",
            )
    _registries[invitation.uid] = registry
    member = _members[invitation.uid] = Member(invitation, instance, loop)
    try:
        return member.place()
    finally:
        threading.Thread(target=_obey, args=(registry, invitation), daemon=True).start()


def _obey(registry: Any, invitation: Invitation) -> None:
    fetch = registry.orders.options(enable_task_events=False)
    core = ray.get_runtime_context().worker.core_worker
    # Ray holds back an actor's exit for as long as it has a request under way.
    while invitation.uid in _members and not core.get_current_actor_should_exit():
        try:
            orders = fetch.remote(invitation.uid, invitation.rank).future().result()
        except ActorUnavailableError:
            continue
        except RayError:
            orders = None
        if orders is None:
            break
        for order in orders:
            _answer_later(registry, order.ticket, partial(_dispatch, order))
    _quit(invitation.uid)


def _dispatch(message: Message) -> Any:
    if message.method == "quit":
        return _quit(message.uid)
    if (member := _members.get(message.uid)) is None:
        raise FormationError("ActorRestarted", "its actor has restarted, and so left the group")
    return getattr(member, message.method)(*message.args)


def _quit(uid: str) -> None:
    if member := _members.get(uid):
        member.quit()
        _members.pop(uid, None)
        _registries.pop(uid, None)


def _answer_later(registry: Any, ticket: int, step: Callable[[], Any]) -> None:
    def answer() -> None:
        outcome = _outcome(step)
        with contextlib.suppress(RayError):
            registry.answer.remote(ticket, outcome)

    threading.Thread(target=answer, name="kubecollective-step", daemon=True).start()


def _outcome(step: Callable[[], Any]) -> Any:
    """The result, or an error that the keeper can read without torch or the user's code."""
    try:
        return step()
    except FormationError as error:
        return error
    except (Exception, Interrupted, SystemExit) as error:
        return FormationError(type(error).__name__, str(error), traceback.format_exc())
