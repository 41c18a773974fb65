"""The frames in the tunnel of `kubectl collective exec`. Each is a kind, a length and some bytes.

The client never half-closes, so the end of its stream means that it is gone. It sends only so much
input as the command has taken, so no unread input can hide that end from the pod.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from enum import IntEnum

from kubecollective_worker.contracts.tunnels import read_exactly

SERVICE = "shell"
#: How many INPUT frames may be without their TAKEN.
INPUT_WINDOW = 16
#: A terminal's rows and columns.
SIZE = struct.Struct("!HH")
_HEADER = struct.Struct("!BI")


class Kind(IntEnum):
    #: From the client. An empty one ends the input.
    INPUT = 1
    #: From the client, with a `SIZE`.
    RESIZE = 2
    TAKEN = 3
    OUTPUT = 4
    ERRORS = 5
    #: The last frame. Its one byte is the exit code.
    EXIT = 6


def encode(kind: Kind, data: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(data)) + data


def read(receive: Callable[[int], bytes]) -> tuple[int, bytes]:
    """Read one frame. Raises ConnectionError at the end of the stream."""
    kind, size = _HEADER.unpack(read_exactly(receive, _HEADER.size))
    return kind, read_exactly(receive, size)
