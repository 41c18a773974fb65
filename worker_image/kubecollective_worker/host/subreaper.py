"""Runs one command, and makes sure that no process of its tree outlives it.

This is a script, started by `process.Process`. As a child subreaper (see prctl(2)) it adopts the
command's orphans, so even a daemon that leaves its session is found. Its standard input is the
control pipe, which takes one request on each line. Times are those of `time.monotonic`.

    terminate TIME PID...   send SIGTERM to the command and to each PID, and kill the tree at TIME
    lease TIME              kill the tree at TIME, unless another lease comes first

End of file, which also comes when the parent dies, kills the tree at once.

What the tree writes to standard error is passed on with the marks of `contracts/streams.py`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Iterable

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_EXECUTE = 127
_NEVER = float("inf")


def become_subreaper() -> None:
    """Have the kernel give this process the orphans among its descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def parents() -> dict[int, int]:
    """The parent of every process, by pid."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            found[int(name)] = int(stat.read().rpartition(b")")[2].split()[1])
    return found


def descendants(root: int) -> list[int]:
    """The pids of all descendants of `root`, breadth first."""
    children: dict[int, list[int]] = {}
    for pid, parent in parents().items():
        children.setdefault(parent, []).append(pid)
    found = list(children.get(root, ()))
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def frees_shared_memory(pid: int) -> bool:
    """Whether this is Python's resource tracker, or torch's manager of shared memory.

    Each removes its clients' files from /dev/shm once they have died, and then exits. So we never
    kill one, and never wait for one.
    """
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            argv = file.read().rstrip(b"\0").split(b"\0")
    except OSError:
        return False
    first_statement = argv[-1].partition(b";")[0]
    return os.path.basename(argv[0]) == b"torch_shm_manager" or (
        argv[-2:-1] == [b"-c"]
        and first_statement.endswith(b".resource_tracker import main")
        and b"\n" not in first_statement
    )


def send_signal(pids: Iterable[int], number: int) -> None:
    """Signal those of the processes that still exist."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class _Supervisor:
    def __init__(self, command: int, errors: int) -> None:
        self._command, self._errors = command, errors
        #: The command's wait status, once it has ended.
        self._status: int | None = None
        #: The processes that got SIGTERM. Empty until that is asked for.
        self._signalled: set[int] = set()
        self._grace_end = self._lease_end = _NEVER

    def run(self, wakeup: int) -> int:
        """Wait for the command, or after SIGTERM for its whole tree. Return its wait status."""
        watched = [0, wakeup, self._errors]
        while self._reap():
            seconds = min(self._grace_end, self._lease_end) - time.monotonic()
            if self._status is not None or seconds <= 0:
                rest = [pid for pid in descendants(os.getpid()) if not frees_shared_memory(pid)]
                if self._status is not None and not rest:
                    break
                if seconds <= 0 or not self._signalled:
                    send_signal(rest, signal.SIGKILL)
                elif self._signalled.isdisjoint(rest):
                    # A wrapper such as a shell dies without passing the signal on.
                    parent = parents()
                    self._terminate(pid for pid in rest if parent.get(pid) == os.getpid())
            timeout = seconds if 0 < seconds < _NEVER else None
            for ready in select.select(watched, [], [], timeout)[0]:
                data = os.read(ready, 1 << 20)  # All that a pipe holds, so never half a line.
                if ready == 0 and data:
                    for line in data.splitlines():
                        self._obey(*line.split())
                elif ready == 0:
                    watched.remove(0)
                    self._grace_end = 0
                elif ready == self._errors:
                    _write_marked(data)
        os.set_blocking(self._errors, False)
        with contextlib.suppress(BlockingIOError):
            _write_marked(os.read(self._errors, 1 << 20))
        assert self._status is not None
        return self._status

    def _reap(self) -> bool:
        """Collect the children that have ended. Returns whether any are left."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._command:
                    self._status = reaped[1]
        except ChildProcessError:
            return False
        return True

    def _obey(self, request: bytes, moment: bytes, *pids: bytes) -> None:
        if request == b"lease":
            self._lease_end = float(moment)
        elif not self._signalled:
            self._grace_end = float(moment)
            tree = descendants(os.getpid())
            self._terminate({self._command, *map(int, pids)}.intersection(tree))
            send_signal(tree, signal.SIGCONT)

    def _terminate(self, pids: Iterable[int]) -> None:
        self._signalled.update(chosen := list(pids))
        send_signal(chosen, signal.SIGTERM)


def _write_marked(data: bytes) -> None:
    data = data.translate(bytes.maketrans(b"\xfe\xff", b"\xfd\xfd"))
    marked = b"\xfe" + data.replace(b"\n", b"\n\xfe") + b"\xff"
    with contextlib.suppress(OSError):  # A full disk must not end the command.
        while marked:  # A signal, such as SIGCHLD, can cut a write to a pipe short.
            marked = marked[os.write(2, marked) :]


def _start(argv: list[str], stderr: int) -> int:
    """Start the command in a new session. In conda's Python, `posix_spawn` cannot do that."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(stderr, 2)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvp(argv[0], argv)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"cannot start {argv[0]!r}: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(_CANNOT_EXECUTE)


def main(argv: list[str]) -> None:
    become_subreaper()
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    errors, stderr = os.pipe()  # This process keeps both ends, so the pipe is never at its end.
    code = os.waitstatus_to_exitcode(_Supervisor(_start(argv, stderr), errors).run(wakeup_reader))
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1:])
