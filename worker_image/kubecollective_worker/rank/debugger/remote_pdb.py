"""pdb on a `Console`. It shows and steps through the user's frames, and none of the runtime's."""

from __future__ import annotations

import bdb
import contextlib
import io
import linecache
import pdb
import sys
import threading
import traceback
from types import FrameType, TracebackType
from typing import Any, cast

from kubecollective_worker.contracts.errors import Interrupted
from kubecollective_worker.rank import stack
from kubecollective_worker.rank.debugger.console import Console

_RUNTIME_MODULES = ("kubecollective_worker.*",)
#: The modules of the functions that `breakpoint()` calls.
_HOOK_MODULES = (__package__, "sitecustomize")
_MAX_SUMMARY = 200

#: Its `at_prompt` is true while the thread takes commands.
_thread = threading.local()


def stop_in(frame: FrameType, role: str, rank: int, header: str | None, tracer: Any) -> None:
    """`tracer` is the thread's trace function until now."""
    if getattr(_thread, "at_prompt", False):  # A command has called code with a breakpoint.
        sys.settrace(tracer)
        return
    stepping = getattr(tracer, "__self__", None)
    debugger = stepping if isinstance(stepping, RemotePdb) else RemotePdb(role, rank)
    frames = [each for each, _ in traceback.walk_stack(frame)]
    own = (each for each in reversed(frames) if not stack.is_runtime(each.f_code.co_filename))
    debugger.outermost, debugger.header = next(own, frame), header
    debugger.set_trace(frame)


def post_mortem(error: Exception, frames: TracebackType, role: str, rank: int) -> None:
    """Take commands until the user leaves, or the call is interrupted."""
    if isinstance(error, bdb.BdbQuit):  # The user has quit at a breakpoint.
        return
    if all(stack.is_runtime(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(frames)):
        return  # The function never began, as with wrong arguments.
    debugger = RemotePdb(role, rank, error)
    debugger.reset()
    try:
        with contextlib.suppress(Interrupted, pdb.Restart):
            debugger.interaction(None, frames)
    finally:
        debugger.finish()


class RemotePdb(pdb.Pdb):
    def __init__(self, role: str, rank: int, error: Exception | None = None) -> None:
        self._console = Console(role, rank, post_mortem=error is not None)
        streams = cast(Any, self._console)
        super().__init__(stdin=streams, stdout=streams, skip=_RUNTIME_MODULES, nosigint=True)
        #: The frame of the call's function, or of the script. Debugging ends when it returns.
        self.outermost: FrameType | None = None
        #: Shown once, before the next prompt.
        self.header: str | None = None
        self._summary = ""
        if error is not None:
            self.header = "".join(traceback.format_exception_only(error)).strip()
            self._summary = self.header.partition("\n")[0][:_MAX_SUMMARY]
        #: The files that the client was asked for.
        self._borrowed: set[str] = set()

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            trace = super().trace_dispatch(frame, event, arg)
        except BaseException:  # As when the user quits, or the call is interrupted.
            self.finish()
            raise
        if event == "return" and frame is self.outermost:
            self.finish()
        return trace

    def interaction(self, frame: FrameType | None, frames: Any) -> None:
        places = list(traceback.walk_stack(frame) if frame else traceback.walk_tb(frames))
        innermost, line = places[0 if frame else -1]
        what = f"raised {self._summary}" if self._summary else "stopped"
        where = f"{innermost.f_code.co_filename}:{line}"
        _thread.at_prompt = True
        try:
            with self._console.stopped(f"{what} at {where}", self._show_place):
                self._borrow_sources({each.f_code.co_filename for each, _ in places})
                if self.header:
                    self.message(self.header)
                self.header = None
                super().interaction(frame, frames)
        finally:
            _thread.at_prompt = False
        if frame and sys.gettrace():
            self._console.running()
        else:
            self.finish()

    def stop_here(self, frame: FrameType) -> bool:
        """Stepping into `breakpoint()` does not stop in what our hook calls."""
        callers = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
        return super().stop_here(frame) and not any(name in _HOOK_MODULES for name in callers)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[Any], int]:
        entries, current = super().get_stack(f, t)
        files = (frame.f_code.co_filename for frame, _ in entries[:current])
        first = next((i for i, file in enumerate(files) if not stack.is_runtime(file)), current)
        return entries[first:], current - first

    def error(self, msg: str) -> None:
        """pdb catches all that a command raises, but an interrupt must end the call."""
        if isinstance(sys.exc_info()[1], Interrupted):
            raise
        super().error(msg)

    def do_interact(self, arg: str) -> Any:
        """interact

        Start an interpreter with the names of the current frame.
        """
        self.error("there is no interpreter on a rank. Type statements at this prompt")

    def finish(self) -> None:
        """Leave nothing behind for the next call: no tracing, no breakpoint and no source."""
        self.clear_all_breaks()
        if getattr(sys.gettrace(), "__self__", None) is self:
            self.set_continue()
        for file in self._borrowed:
            linecache.cache.pop(file, None)
        self._borrowed.clear()
        self.outermost = None
        self._console.close()

    def _show_place(self) -> None:
        """As `print_stack_entry`, which before Python 3.13 would undo the user's assignments."""
        frame, line = self.stack[self.curindex]
        file = frame.f_code.co_filename
        source = linecache.getline(file, line).strip()
        self.message(f"> {file}({line}){frame.f_code.co_name}()\n-> {source}")

    def _borrow_sources(self, files: set[str]) -> None:
        """A function of the caller's script or notebook comes without its file."""
        for file in files - self._borrowed:
            if not linecache.getlines(file) and not file.startswith("<frozen "):
                self._borrowed.add(file)
                if text := self._console.source_of(file):
                    # Without a time of change, linecache never looks for the file.
                    linecache.cache[file] = (len(text), None, io.StringIO(text).readlines(), file)
