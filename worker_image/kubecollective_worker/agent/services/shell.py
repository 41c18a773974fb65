"""`kubectl collective exec`, in the pod. `contracts.shell` has the frames."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import io
import os
import select
import shutil
import struct
import sys
import termios

from kubecollective_worker.agent.services import surroundings
from kubecollective_worker.agent.services.base import Arguments, Connection, ServedRank
from kubecollective_worker.contracts import shell
from kubecollective_worker.contracts.shell import Kind
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES
from kubecollective_worker.host import with_streams
from kubecollective_worker.host.process import Process

#: From SIGTERM to SIGKILL, once the client is gone.
_GRACE_SECONDS = 2.0


def serve(connection: Connection, arguments: Arguments, rank: ServedRank) -> None:
    """`terminal` is absent for pipes, or else has the `type` and the `size` of the client's."""
    environment, folder = surroundings.of_rank(rank)
    terminal = arguments.get("terminal")
    # `ours` closes first, so that a shell gets the SIGHUP that it obeys.
    with contextlib.ExitStack() as stopping, contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:

            def own(descriptor: int, mode: str) -> io.FileIO:
                return ours.enter_context(io.FileIO(descriptor, mode))

            if terminal:
                environment["TERM"] = terminal["type"]
                master, slave = os.openpty()
                stdin = own(master, "r+")
                outputs, streams = {Kind.OUTPUT: stdin}, [slave] * 3
                _resize(stdin, *terminal["size"])
            else:
                pipes = [os.pipe() for _ in range(3)]
                stdin = own(pipes[0][1], "w")
                outputs = {Kind.OUTPUT: own(pipes[1][0], "r"), Kind.ERRORS: own(pipes[2][0], "r")}
                streams = [pipes[0][0], pipes[1][1], pipes[2][1]]
            for descriptor in set(streams):
                theirs.callback(os.close, descriptor)
            starter = [sys.executable, "-I", "-S", with_streams.__file__, *map(str, streams)]
            default = shutil.which("bash", path=environment.get("PATH")) or "/bin/sh"
            argv = [*starter, *(arguments["command"] or [default])]
            process = Process(argv, environment, folder, pass_fds=streams)
            stopping.callback(process.stop, _GRACE_SECONDS)
        connection.confirm()
        _Copy(connection, stdin, outputs).run()
        connection.sendall(shell.encode(Kind.EXIT, bytes([process.wait() or 0])))


class _Copy:
    def __init__(
        self, connection: Connection, stdin: io.FileIO, outputs: dict[Kind, io.FileIO]
    ) -> None:
        self._connection, self._stdin, self._outputs = connection, stdin, outputs
        self._input: collections.deque[bytes] = collections.deque()
        os.set_blocking(stdin.fileno(), False)

    def run(self) -> None:
        """Return when the output ends. The subreaper holds it open until the whole tree is gone."""
        while self._outputs:
            wanted = {file.fileno(): select.POLLIN for file in self._outputs.values()}
            wanted[self._connection.fileno()] = select.POLLIN
            if self._input:
                wanted[self._stdin.fileno()] = wanted.get(self._stdin.fileno(), 0) | select.POLLOUT
            poll = select.poll()
            for descriptor, events in wanted.items():
                poll.register(descriptor, events)
            ready = {descriptor for descriptor, _ in poll.poll()}
            for kind, file in list(self._outputs.items()):
                if file.fileno() in ready:
                    self._send_output(kind, file)
            if self._connection.fileno() in ready:
                self._receive()
            if self._input:
                self._write_input()

    def _send_output(self, kind: Kind, file: io.FileIO) -> None:
        try:
            data = file.read(CHUNK_BYTES)
        except OSError:  # This is how a terminal ends.
            data = b""
        if data:
            self._connection.sendall(shell.encode(kind, data))
        elif data is not None:
            del self._outputs[kind]

    def _receive(self) -> None:
        kind, data = shell.read(self._connection.recv)
        if kind == Kind.INPUT:
            self._input.append(data)
        elif kind == Kind.RESIZE:
            _resize(self._stdin, *shell.SIZE.unpack(data))

    def _write_input(self) -> None:
        data = self._input.popleft()
        if not data:
            self._stdin.close()
            return
        try:
            rest = data[self._stdin.write(data) or 0 :]
        except OSError:  # The command has ended.
            rest = b""
        if rest:
            self._input.appendleft(rest)
        else:
            self._connection.sendall(shell.encode(Kind.TAKEN))


def _resize(terminal: io.FileIO, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
