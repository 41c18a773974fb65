"""Runs one command, and makes sure that no process of its tree outlives it.

This is a script, started by `process.Process`. As a child subreaper (see prctl(2)) it adopts the
command's orphans, so even a daemon that leaves its session is found. Its standard input is the
control pipe: a byte asks for SIGTERM, and end of file, which also comes when the parent dies, for
SIGKILL.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_EXECUTE = 127


def descendants(root: int) -> list[int]:
    """The pids of all descendants of `root`, breadth first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = list(children.get(root, ()))
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def _signal_tree(*signals: int) -> None:
    for pid in descendants(os.getpid()):
        for number in signals:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def _supervise(command_pid: int, wakeup_reader: int) -> int:
    """Wait for the command, or after SIGTERM for its whole tree. Return the command's status."""
    status: int | None = None
    terminating = False
    watched = [0, wakeup_reader]
    while True:
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == command_pid:
                    status = reaped[1]
        except ChildProcessError:
            assert status is not None
            return status
        if 0 not in watched or (status is not None and not terminating):
            _signal_tree(signal.SIGKILL)
        for ready in select.select(watched, [], [])[0]:
            data = os.read(ready, 512)
            if ready == 0 and data:
                terminating = True
                _signal_tree(signal.SIGTERM, signal.SIGCONT)
            elif ready == 0:
                watched.remove(0)


def main(argv: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        command_pid = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT),
        )
    except OSError as error:
        print(f"cannot start {argv[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(_CANNOT_EXECUTE)
    code = os.waitstatus_to_exitcode(_supervise(command_pid, wakeup_reader))
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1:])
