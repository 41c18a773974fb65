"""Runs calls on one rank, and holds what outlives them: `ctx.state` and the actor instance."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import inspect
import math
import pkgutil
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch.distributed as dist

from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import (
    OutputChunk,
    RankException,
    RankOutcome,
    Reply,
    Request,
)
from kubecollective_worker.contracts.errors import (
    FormationError,
    Interrupted,
    ResultTooLarge,
)
from kubecollective_worker.contracts.limits import MAX_RESULT_BYTES, result_refusal
from kubecollective_worker.contracts.protocol import DEVICE_FAILED, WRONG_VALUES
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.pickling import pickler
from kubecollective_worker.process_groups import optimizer_steps
from kubecollective_worker.process_groups.communicator import Communicator
from kubecollective_worker.process_groups.origins import FORMATION
from kubecollective_worker.rank import builtin_calls, debugger, exceptions
from kubecollective_worker.rank.caller_code import CallerCode
from kubecollective_worker.rank.collectives import CallCollectives
from kubecollective_worker.rank.context import Context, LinkFinder, no_links
from kubecollective_worker.rank.idle_collection import IdleCollection

#: How long a rank waits for its GPU before it reports which collectives it has begun. If the
#: others have not begun the same, waiting longer would only wait for the hang timeout.
_FIRST_WAIT_SECONDS = 0.1
_NO_VALUE: Any = object()


class Executor:
    """Runs functions and actor methods. Only the rank's work thread uses it."""

    def __init__(
        self,
        collectives: CallCollectives,
        actor: str = "",
        *,
        instance: Any = None,
        links: LinkFinder = no_links,
    ) -> None:
        """`actor` names a class to build, as "package.module:Class". `instance` is one built."""
        self._collectives = collectives
        self._actor = actor
        self._instance = instance
        self._links = links
        #: How the function ended, until its work on the GPU has ended too.
        self._value = _NO_VALUE
        self._raised: RankException | None = None
        self._mid_step = False
        #: A large result, until the sequencer asks for it.
        self._held = b""
        self._idle_collection = IdleCollection()
        self._code = CallerCode()
        self.context: Context | None = None

    def formed(self, communicator: Communicator) -> None:
        """Update `ctx` for a new epoch, then build the actor or run its `on_formed`.

        The actor's own exceptions pass through.
        """
        info, device, group = communicator.info, communicator.device, communicator.group
        if self.context is None:
            self.context = Context(info, device, actor=self._instance, _find_link=self._links)
        context = self.context
        context.seat, context.device, context._group = info, device, group
        context.groups_kept = communicator.keeping.kept
        self._held = b""
        self._code.activate(frozenset(), {})
        self._collectives.formed(communicator.tracker)
        self._collectives.begin(info, FORMATION.id)
        if self._actor and context.actor is None:
            factory = pkgutil.resolve_name(self._actor)
            wants_context = "ctx" in inspect.signature(factory).parameters
            context.actor = factory(ctx=context) if wants_context else factory()
        if hook := getattr(context.actor, "on_formed", None):
            _finish(hook(context))
        self._collectives.wait(info, math.inf)
        self._collectives.end()

    def begin(self, call_id: str) -> None:
        """Reset the state of the call before. Call this and `outcome` where no interrupt lands."""
        self._value, self._raised, self._held = _NO_VALUE, None, b""
        self._mid_step = False
        self._collectives.begin(self._seat, call_id)

    def execute(self, request: Request) -> Reply:
        """Run a call, and wait for its work on the GPU. Raises `FormationError` if a GPU fails."""
        if request.release:
            held, self._held = self._held, b""
            return Reply(held if len(held) <= request.max_result_bytes else b"")
        if not request.resume:
            with self._recording_errors(request):
                self._value = self._run(request)
                self._collectives.check_threads()
        result = None
        with self._recording_errors(request):
            self._collectives.wait(self._seat, math.inf if request.resume else _FIRST_WAIT_SECONDS)
            if self._value is not _NO_VALUE:
                result = b"" if self._collectives.gpu_busy else self._take_result(request)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        made = dist.distributed_c10d._world.group_count
        groups = tuple(self._collectives.groups())
        steps = optimizer_steps.in_call()
        return Reply(result, self._raised, groups, made, self._mid_step, len(self._held), steps)

    def outcome(
        self, reply: Reply | None, printed: OutputChunk, counted: bool, threads_left: bool
    ) -> RankOutcome:
        tallies = self._collectives.tallies()
        entered = self._collectives.entered(tallies)
        unfinished = self._collectives.unfinished(entered)
        if not self._collectives.gpu_busy:
            self._collectives.end()
            self._idle_collection.call_ended()
        return RankOutcome(
            reply,
            printed,
            entered,
            unfinished=unfinished,
            counted=counted,
            gpu_busy=self._collectives.gpu_busy,
            tallies=tallies,
            threads_left=threads_left,
        )

    @property
    def _seat(self) -> RankInfo:
        assert self.context
        return self.context.seat

    @contextlib.contextmanager
    def _recording_errors(self, request: Request) -> Iterator[None]:
        """Keep the first error for the caller. A later one can still mark a group as failed."""
        try:
            yield
        except Interrupted as error:
            self._value = _NO_VALUE
            self._mid_step |= self._collectives.mid_step(error)
        except BaseException as error:  # sys.exit() in a function must not end the rank
            if isinstance(error, FormationError) and error.reason in (DEVICE_FAILED, WRONG_VALUES):
                where = self._raised.traceback if self._raised else ""
                raise FormationError(error.reason, error.message, where) from None
            assert self.context
            raised = exceptions.describe(
                error, _without_own_frames(error.__traceback__), self.context, request.caller_python
            )
            first = self._raised or raised
            self._mid_step |= self._collectives.mid_step(error)
            self._value = _NO_VALUE
            self._raised = dataclasses.replace(
                first, distributed=first.distributed or raised.distributed
            )

    def _run(self, request: Request) -> Any:
        self._idle_collection.call_began(request.payload)
        if request.reset_models:
            self._collectives.reset_models()
        self._code.activate(request.digests, request.code)
        target, args, kwargs = pickler.loads(request.payload)
        if request.builtin == BuiltinCall.DEBUG:
            with debugger.PostMortem():
                return _finish(target(self.context, *args, **kwargs))
        if request.builtin:
            target = builtin_calls.named(request.builtin)
        if isinstance(target, str):
            return _finish(self._method(target)(*args, **kwargs))
        return _finish(target(self.context, *args, **kwargs))

    def _take_result(self, request: Request) -> bytes:
        value, self._value = self._value, _NO_VALUE
        result = pickler.dumps_result(value, request.caller_python)
        if len(result) > MAX_RESULT_BYTES:
            raise ResultTooLarge(result_refusal("the result is", len(result)))
        if len(result) > request.max_result_bytes:
            self._held, result = result, b""
        return result

    def _method(self, name: str) -> Any:
        if self.context is None or self.context.actor is None:
            raise LookupError(
                f"there is no actor to call {name!r} on. Set the role's `actor` to "
                '"package.module:Class", or use run() with a function'
            )
        return getattr(self.context.actor, name)


def _finish(value: Any) -> Any:
    """Run an `async def` to its end, on this thread, so that it keeps its place in the order."""
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    own = (__name__, builtin_calls.cell.__name__)
    while frames and frames.tb_frame.f_globals.get("__name__") in own:
        frames = frames.tb_next
    return frames
