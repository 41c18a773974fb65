"""pdb on a rank, with its prompt at a client. `contracts.debugger` has the protocol.

A rank actor names `set_trace` in PYTHONBREAKPOINT, and a command's `sitecustomize` makes it the
hook of `breakpoint()`. Nothing here imports pdb before it is needed.
"""

from __future__ import annotations

import os
import sys
from types import FrameType, TracebackType

from kubecollective_worker.backends import error_text
from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.contracts.ranks import RankInfo
from kubecollective_worker.host import environment, rundir

HOOK = f"{__name__}.set_trace"
#: "ROLE/RANK". The processes that a rank actor starts inherit it.
RANK_VARIABLE = "KUBECOLLECTIVE_DEBUG_RANK"
#: `ray.init()` sets the second, and a local group inherits it. `sitecustomize` has the same two.
_NO_CHOICE = ("", "ray.util.rpdb._driver_set_trace")


def install(info: RankInfo) -> None:
    """In a rank actor: replace Ray's PYTHONBREAKPOINT by the pod's own, or else by ours."""
    if RANK_VARIABLE not in os.environ:
        chosen = rundir.container_environment().get("PYTHONBREAKPOINT", "")
        environment.update({"PYTHONBREAKPOINT": HOOK if chosen in _NO_CHOICE else chosen})
    environment.update({RANK_VARIABLE: f"{info.role}/{info.rank}"})


def takes_breakpoints() -> bool:
    """In a rank actor: whether `breakpoint()` opens this debugger."""
    return os.environ.get("PYTHONBREAKPOINT") == HOOK


def set_trace(*, header: str | None = None) -> None:
    """As `pdb.set_trace`."""
    stop_in(sys._getframe(1), *_own_rank(), header=header)


def stop_in(frame: FrameType, role: str, rank: int, *, header: str | None = None) -> None:
    """Wait at a prompt in this frame of the running thread."""
    tracer = sys.gettrace()
    sys.settrace(None)  # If the user is stepping, the debugger must not trace itself.
    from kubecollective_worker.rank.debugger import remote_pdb

    remote_pdb.stop_in(frame, role, rank, header, tracer)


class PostMortem:
    """A context manager that waits at a prompt where an exception was raised, then lets it pass.

    It does so within the call. After it, the ranks on NCCL may have new processes.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if isinstance(error, Exception) and frames and not _is_only_an_effect(error):
            from kubecollective_worker.rank.debugger import remote_pdb

            remote_pdb.post_mortem(error, frames, *_own_rank())


def _own_rank() -> tuple[str, int]:
    role, _, rank = os.environ[RANK_VARIABLE].rpartition("/")
    return role, int(rank)


def _is_only_an_effect(error: BaseException) -> bool:
    """Whether it comes from a peer's failure, or from the clean-up of an interrupted call."""
    if isinstance(error, RuntimeError) and error_text.is_peer_error(str(error)):
        return True
    chain = [error]
    while (earlier := chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return any(isinstance(each, Interrupted) for each in chain)
