"""Receives the registry's messages in an actor whose class knows nothing of groups.

A step comes through `__ray_call__`, so it is queued among the actor's own methods. Control messages
must arrive while the actor is busy, so a thread long-polls the registry. That thread also leaves
the group when the registry has dropped it or died.

The registry imports this module, so torch is imported only in the actor.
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
from kubecollective_worker.plain_ray.messages import (
    ActorPlacement,
    Deferred,
    MemberMessage,
    MemberSpec,
)

if TYPE_CHECKING:
    from kubecollective_worker.plain_ray.member import Member

_members: dict[str, Member] = {}
_registries: dict[str, Any] = {}


def is_member(_: Any, uid: str) -> bool:
    return uid in _members


def run_step(instance: Any, message: MemberMessage, registry: Any = None) -> Any:
    """Run a step in the actor, and return its result or its `FormationError`.

    `registry` comes only with the first step, because Ray logs each handle that it unpickles.
    """
    loop = _actor_loop()
    if registry is not None:
        step = partial(_add_member, instance, loop, registry, *message.args)
    else:
        step, registry = partial(_dispatch, message), _registries.get(message.uid)
    if loop is None or registry is None:
        return _outcome(step)
    _reply_from_thread(registry, message.message_id, step)
    return Deferred()


def _actor_loop() -> asyncio.AbstractEventLoop | None:
    """An async actor's event loop. `__ray_call__` runs on another thread, which feeds that loop."""
    core = ray.get_runtime_context().worker.core_worker
    if not core.current_actor_is_asyncio():
        return None
    loop: asyncio.AbstractEventLoop
    loop, _ = core.get_event_loop(PythonFunctionDescriptor("", "__init__"), None)
    return loop


def _add_member(
    instance: Any, loop: asyncio.AbstractEventLoop | None, registry: Any, spec: MemberSpec
) -> ActorPlacement:
    from kubecollective_worker.plain_ray.member import Member

    for other in [member.spec for member in list(_members.values())]:
        if other.namespace == spec.namespace:
            if other.uid not in spec.current:
                _quit(other.uid)
        elif other.backend == spec.backend:
            raise FormationError(
                "AlreadyInGroup",
                f"it is in a {other.backend} group of the Ray namespace {other.namespace!r}. An "
                "actor can be in one group per backend",
            )
    _registries[spec.uid] = registry
    member = _members[spec.uid] = Member(spec, instance, loop)
    try:
        return member.placement()
    finally:
        threading.Thread(target=_poll_control_messages, args=(registry, spec), daemon=True).start()


def _poll_control_messages(registry: Any, spec: MemberSpec) -> None:
    fetch = registry.control_messages.options(enable_task_events=False)
    core = ray.get_runtime_context().worker.core_worker
    # Ray holds back an actor's exit for as long as it has a request under way.
    while spec.uid in _members and not core.get_current_actor_should_exit():
        try:
            messages = fetch.remote(spec.uid, spec.rank).future().result()
        except ActorUnavailableError:
            continue
        except RayError:
            messages = None
        if messages is None:
            break
        for message in messages:
            _reply_from_thread(registry, message.message_id, partial(_dispatch, message))
    _quit(spec.uid)


def _dispatch(message: MemberMessage) -> Any:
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


def _reply_from_thread(registry: Any, message_id: int, step: Callable[[], Any]) -> None:
    def reply() -> None:
        outcome = _outcome(step)
        with contextlib.suppress(RayError):
            registry.reply.remote(message_id, outcome)

    threading.Thread(target=reply, name="kubecollective-step", daemon=True).start()


def _outcome(step: Callable[[], Any]) -> Any:
    """The result, or an error that the registry can read without torch or the user's code."""
    try:
        return step()
    except FormationError as error:
        return error
    except (Exception, Interrupted, SystemExit) as error:
        return FormationError(type(error).__name__, str(error), traceback.format_exc())
