"""The calls that the plugin makes by name, and the types in their arguments and errors.

A built-in call runs a function of the group's own runtime, which is in `rank/builtin_calls/`. No
bytecode travels, so the plugin may have any version of Python.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

#: How long the command of `RUN_COMMAND` gets between SIGTERM and SIGKILL, when the call is
#: interrupted or another rank's command fails.
COMMAND_GRACE_SECONDS = 5.0


class BuiltinCall(str, Enum):
    """The values are the names in the protocol, and never change."""

    #: `kubectl collective run`
    RUN_COMMAND = "run-command"
    #: `kubectl collective check`
    CHECK_FABRIC = "check-fabric"
    #: `%%ranks` in a notebook
    RUN_CELL = "run-cell"
    #: `Group.debug`: the payload's own function, with a prompt where it raises.
    DEBUG = "debug"
    #: `Group.on_formed`, with a function and with None
    ON_FORMED = "on-formed"
    REMOVE_ON_FORMED = "remove-on-formed"


class File(NamedTuple):
    """One file of the folder that `RUN_COMMAND` runs in."""

    mode: int
    #: Compressed with zlib. For a symbolic link, its target.
    data: bytes


class CommandFailed(Exception):
    """The command of `RUN_COMMAND` exited with a code other than 0."""

    def __init__(self, code: int, peer_error: bool) -> None:
        super().__init__(code, peer_error)
        self.code = code
        #: Whether it seems to have failed only because a peer had.
        self.peer_error = peer_error

    def __str__(self) -> str:
        return f"the command ended with exit code {self.code}"
