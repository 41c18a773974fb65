"""The registry's ordered connection to one actor, shared by all the groups that the actor is in.

An actor is sent one step at a time, and each step is queued on all its actors at once. So all
actors see all steps in one order, and two groups cannot each hold an actor that the other awaits.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayError

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.plain_ray import dispatch
from kubecollective_worker.plain_ray.messages import Deferred, MemberMessage

#: How often an actor is checked for being alive. A serial actor's step fails at once if it dies.
LIVENESS_SECONDS = 0.5


class PendingReplies:
    """Futures for the replies that actors send separately, and not as return values."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}

    def expect(self) -> tuple[int, asyncio.Future[Any]]:
        message_id = next(self._numbers)
        reply = self._open[message_id] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda _: self._open.pop(message_id))
        return message_id, reply

    def resolve(self, message_id: int, outcome: Any) -> None:
        if (reply := self._open.get(message_id)) and not reply.done():
            reply.set_result(outcome)


class ActorChannel:
    def __init__(self, actor: Any, replies: PendingReplies) -> None:
        self.dead = False
        self._replies = replies
        self._registry = ray.get_runtime_context().current_actor
        # Whatever the actor's options say, a step that ran twice would put the ranks out of step.
        self._call = actor.__ray_call__.options(max_task_retries=0, enable_task_events=False)
        self._last: asyncio.Task[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def step(
        self, wanted: Callable[[], bool], uid: str, method: str, *args: Any
    ) -> asyncio.Task[Any]:
        """Queue a step, which is dropped if it is no longer `wanted` when its turn comes.

        The task gives its result or a `FormationError`. It must not be cancelled.
        """
        sending = self._send(self._last, wanted, uid, method, args)
        # In a caller's context, Ray would cancel the step with that caller's task.
        self._last = contextvars.Context().run(asyncio.create_task, sending)
        return self._last

    async def check_membership(self, uid: str) -> FormationError | None:
        """Return why the actor is no longer in the group `uid`, or None if it still is."""
        try:
            if not await self._call.remote(dispatch.is_member, uid):
                return FormationError("ActorRestarted", "its actor has restarted")
        except ActorDiedError as error:
            return self._to_formation_error(error)
        except RayError:
            pass  # It is out of reach or restarting, and the next check will tell which.
        return None

    async def _send(
        self,
        previous: asyncio.Task[Any] | None,
        wanted: Callable[[], bool],
        uid: str,
        method: str,
        args: tuple[Any, ...],
    ) -> Any:
        if previous and not previous.done():
            await asyncio.wait([previous])
        if not wanted():
            return None
        message_id, reply = self._replies.expect()
        try:
            message = MemberMessage(uid, message_id, method, args)
            registry = self._registry if method == "add_member" else None
            outcome = await self._call.remote(dispatch.run_step, message, registry)
            if not isinstance(outcome, Deferred):
                return outcome
            while not (await asyncio.wait([reply], timeout=LIVENESS_SECONDS))[0]:
                lost = await self.check_membership(uid)
                # An actor is no member before `add_member` has run, nor after it has quit.
                if (
                    lost
                    and not reply.done()
                    and (self.dead or method != "add_member" or not wanted())
                ):
                    return lost
            return reply.result()
        except RayError as error:
            return self._to_formation_error(error)
        finally:
            reply.cancel()

    def _to_formation_error(self, error: Exception) -> FormationError:
        self.dead |= isinstance(error, ActorDiedError)
        if isinstance(error, RayActorError):
            return FormationError("ActorDied", "its actor died or cannot be reached", str(error))
        cause = getattr(error, "cause", error)
        return FormationError(type(cause).__name__, str(cause), str(error))
