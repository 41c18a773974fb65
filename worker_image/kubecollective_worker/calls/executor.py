"""Runs calls on one rank, and holds what outlives them: `ctx.state` and the actor instance."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from kubecollective_worker.calls import pickling
from kubecollective_worker.calls.caller_code import CallerCode
from kubecollective_worker.calls.command import CommandFailed
from kubecollective_worker.calls.context import Context, LinkFinder, no_links
from kubecollective_worker.calls.contract import Interrupted
from kubecollective_worker.calls.limits import MAX_RESULT_BYTES, MIB, describe_size
from kubecollective_worker.calls.messages import Raised, Reply, Request
from kubecollective_worker.echo import is_echo
from kubecollective_worker.protocol import MAX_MESSAGE
from kubecollective_worker.seat import Seat

_MAX_TRACEBACK = 64 * 1024
_MAX_PICKLED_EXCEPTION = MIB


class ResultTooLarge(ValueError):
    pass


class Executor:
    """Only the rank's work thread uses this."""

    def __init__(
        self,
        actor: str = "",
        *,
        instance: Any = None,
        links: LinkFinder = no_links,
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        """`actor` names a class to build, as "package.module:Class". `instance` is one built.

        `settle` runs after each function, and raises if its result cannot be trusted.
        """
        self._actor = actor
        self._instance = instance
        self._links, self._settle = links, settle
        self._code = CallerCode()
        self.context: Context | None = None

    def formed(self, seat: Seat, device: torch.device, group: Any = None) -> None:
        """Take a seat in a verified communicator. The actor's own exceptions pass through."""
        if self.context is None:
            self.context = Context(seat, device, actor=self._instance, _find_link=self._links)
        context = self.context
        context.seat, context.device, context._group = seat, device, group
        self._code.activate(frozenset(), {})
        if self._actor and context.actor is None:
            factory = pkgutil.resolve_name(self._actor)
            wants_context = "ctx" in inspect.signature(factory).parameters
            context.actor = factory(ctx=context) if wants_context else factory()
        if hook := getattr(context.actor, "on_formed", None):
            _finish(hook(context))

    def execute(self, request: Request) -> Reply:
        result = raised = None
        try:
            result = self._run(request)
        except Interrupted:
            pass
        except BaseException as error:  # sys.exit() in a function must not end the rank
            raised = _describe(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        world = dist.distributed_c10d._world
        return Reply(result, raised, tuple(world.pg_names.values()), world.group_count)

    def _run(self, request: Request) -> bytes:
        self._code.activate(request.digests, request.code)
        target, args, kwargs = pickling.loads(request.payload)
        if isinstance(target, str):
            value = self._method(target)(*args, **kwargs)
        else:
            value = target(self.context, *args, **kwargs)
        value = _finish(value)
        self._settle()
        result = pickling.dumps(value, to_cpu=True)
        if len(result) > request.max_result_bytes:
            raise ResultTooLarge(
                f"the result is {describe_size(len(result))}, and this rank's share of the "
                f"{describe_size(MAX_RESULT_BYTES)} that a call may return is "
                f"{describe_size(request.max_result_bytes)}. Keep it in ctx.state and fetch it in "
                "parts, or write it to storage"
            )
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


def _describe(error: BaseException) -> Raised:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    try:
        pickled = pickling.dumps(error, to_cpu=True)
    except Exception:
        pickled = b""
    return Raised(
        summary=summary[:MAX_MESSAGE],
        traceback=text[-_MAX_TRACEBACK:],
        pickled=pickled if len(pickled) <= _MAX_PICKLED_EXCEPTION else b"",
        echo=_is_victim(error) or (isinstance(error, CommandFailed) and error.echo),
        distributed=any(_is_victim(link) or _is_distributed(link) for link in _chain(error)),
    )


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) and link not in chain:
        chain.append(link)
    return chain


def _is_victim(error: BaseException) -> bool:
    """Backends raise RuntimeError. An OSError with the same words is about the user's socket."""
    return isinstance(error, RuntimeError) and is_echo(
        "".join(traceback.format_exception_only(error))
    )


def _is_distributed(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__")) if frames else ""
    return isinstance(error, dist.DistError) or module.startswith("torch.distributed")
