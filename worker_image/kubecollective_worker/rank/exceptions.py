"""Describes an exception of a call: what caused it, and what it means for the process groups."""

from __future__ import annotations

import contextlib
import traceback
from types import FrameType, TracebackType

import torch.distributed as dist

from kubecollective_worker import backends
from kubecollective_worker.backends.error_text import is_peer_error
from kubecollective_worker.contracts.builtin_calls import CommandFailed
from kubecollective_worker.contracts.calls import PYTHON, RankException
from kubecollective_worker.contracts.errors import LeftoverThread, LostLink
from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.contracts.protocol import MAX_MESSAGE
from kubecollective_worker.pickling import pickler
from kubecollective_worker.process_groups.tracking import is_lost_group_error
from kubecollective_worker.rank.context import Context

_MAX_TRACEBACK = 64 * 1024
_MAX_PICKLED_EXCEPTION = MIB


def describe(
    error: BaseException, frames: TracebackType | None, context: Context, python: str = PYTHON
) -> RankException:
    """`frames` is the part of the traceback that the caller is shown, and `python` its version."""
    backend = backends.named(context.seat.backend)
    try:
        pickled = pickler.dumps_result(error, python)
    except Exception:
        pickled = b""
    # An operation on a group that is gone reaches no peer, and leaves the present groups alone.
    chain = _chain(error)
    live = [link for link in chain if not is_lost_group_error(link)]
    return RankException(
        summary=_summary(error)[:MAX_MESSAGE],
        traceback="".join(traceback.format_exception(type(error), error, frames))[-_MAX_TRACEBACK:],
        pickled=pickled if len(pickled) <= _MAX_PICKLED_EXCEPTION else b"",
        peer_error=(_is_peer_error(error) and error in live)
        or (isinstance(error, CommandFailed) and error.peer_error),
        distributed=any(
            _is_peer_error(link) or (_is_distributed(link) and not backend.left_group_usable(link))
            for link in live
            if not isinstance(link, LostLink | LeftoverThread)
        ),
        lost_group=len(live) < len(chain),
        missing_state=_is_missing_state(error, context),
        exit_code=error.code if isinstance(error, CommandFailed) else None,
    )


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) and link not in chain:
        chain.append(link)
    return chain


def _innermost_frame(error: BaseException) -> FrameType | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1] if frames else None


def _is_peer_error(error: BaseException) -> bool:
    """Whether a backend reports a lost peer. An OSError with the same text is the user's own."""
    return isinstance(error, RuntimeError) and is_peer_error(_summary(error))


def _is_distributed(error: BaseException) -> bool:
    frame = _innermost_frame(error)
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return isinstance(error, dist.DistError) or module.startswith("torch.distributed")


def _is_missing_state(error: BaseException, context: Context) -> bool:
    """Whether code that names `state` failed on a key that `ctx.state` does not have."""
    if type(error) is KeyError and error.args and (frame := _innermost_frame(error)):
        with contextlib.suppress(TypeError):  # Its argument is no key, as it cannot be hashed.
            return "state" in frame.f_code.co_names and error.args[0] not in context.state
    return False
