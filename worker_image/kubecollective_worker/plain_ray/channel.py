"""The keeper's way to one actor, shared by all the groups that the actor is in.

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
from kubecollective_worker.plain_ray.messages import Deferred, Message

#: How often an actor is asked whether it lives. A serial actor's step tells of a death at once.
PULSE_SECONDS = 0.5


class Tickets:
    """Pairs messages with the answers that do not come back as return values."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}

    def issue(self) -> tuple[int, asyncio.Future[Any]]:
        ticket = next(self._numbers)
        answer = self._open[ticket] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._open.pop(ticket))
        return ticket, answer

    def redeem(self, ticket: int, outcome: Any) -> None:
        if (answer := self._open.get(ticket)) and not answer.done():
            answer.set_result(outcome)


class Line:
    def __init__(self, actor: Any, tickets: Tickets) -> None:
        self.dead = False
        self._tickets = tickets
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

    async def loss(self, uid: str) -> FormationError | None:
        """Say how the actor has lost its seat in a group, if it has."""
        try:
            if not await self._call.remote(dispatch.is_member, uid):
                return FormationError("ActorRestarted", "its actor has restarted")
        except ActorDiedError as error:
            return self._explain(error)
        except RayError:
            pass  # It is out of reach or restarting, and the next pulse will tell which.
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
        ticket, answer = self._tickets.issue()
        try:
            message = Message(uid, ticket, method, args)
            registry = self._registry if method == "enlist" else None
            outcome = await self._call.remote(dispatch.take_step, message, registry)
            if not isinstance(outcome, Deferred):
                return outcome
            while not (await asyncio.wait([answer], timeout=PULSE_SECONDS))[0]:
                lost = await self.loss(uid)
                # An actor is no member before it has enlisted, nor after it has quit.
                if lost and not answer.done() and (self.dead or method != "enlist" or not wanted()):
                    return lost
            return answer.result()
        except RayError as error:
            return self._explain(error)
        finally:
            answer.cancel()

    def _explain(self, error: Exception) -> FormationError:
        self.dead |= isinstance(error, ActorDiedError)
        if isinstance(error, RayActorError):
            return FormationError("ActorDied", "its actor died or cannot be reached", str(error))
        cause = getattr(error, "cause", error)
        return FormationError(type(cause).__name__, str(cause), str(error))
