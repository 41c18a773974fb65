"""Keeps standard error apart from standard output in one stream of bytes, and splits lines.

A rank's output is one file, so that its order is kept. What went to standard error begins with one
mark and ends with another, or with its line. UTF-8 has neither byte, so no text can be taken for a
mark. `host/subreaper.py` writes the same format.
"""

from __future__ import annotations

import re

_BEGIN, _END = b"\xfe", b"\xff"
#: Puts another byte that is no UTF-8 in their place.
_NO_MARKS = bytes.maketrans(_BEGIN + _END, b"\xfd\xfd")
_STDERR = re.compile(rb"(\xfe[^\n\xff]*(?:\n\xfe[^\n\xff]*)*\n?\xff?)")
_EMPTY_UPDATE = re.compile(rb"(?<![^\r\n])\r(?!\n)")


def as_stderr(data: bytes) -> bytes:
    return _BEGIN + data.translate(_NO_MARKS).replace(b"\n", b"\n" + _BEGIN) + _END


def unmarked(data: bytes) -> bytes:
    return _STDERR.sub(lambda marked: marked[0].translate(None, _BEGIN + _END), data)


class Lines:
    """Turns the pieces of one rank's output into whole lines, for each of its two streams.

    A line ends with a line feed, or with the carriage return of a progress bar. tqdm writes that
    before an update and not after it, so what follows one is passed on at once.
    """

    def __init__(self, longest: int) -> None:
        self._streams = {stderr: _Stream(longest) for stderr in (False, True)}
        self._in_stderr = False

    def add(self, data: bytes) -> list[tuple[bool, bytes]]:
        """Return blocks of lines, each with whether it is of standard error."""
        if not data:
            return []
        parts = _STDERR.split(_BEGIN + data if self._in_stderr else data)
        self._in_stderr = len(parts) > 1 and not parts[-1] and not data.endswith((_END, b"\n"))
        parts[1::2] = map(unmarked, parts[1::2])
        pieces = ((index % 2 == 1, part) for index, part in enumerate(parts))
        blocks = [(stderr, self._streams[stderr].add(piece)) for stderr, piece in pieces if piece]
        blocks += [(stderr, stream.update()) for stderr, stream in self._streams.items()]
        return [(stderr, block) for stderr, block in blocks if block]

    def finish(self) -> list[tuple[bool, bytes]]:
        """Return the lines that have no ending yet, with one."""
        blocks = ((stderr, stream.finish()) for stderr, stream in self._streams.items())
        return [(stderr, block) for stderr, block in blocks if block]


class _Stream:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._partial = b""
        #: Whether the unfinished line follows a carriage return, and has been passed on as it is.
        self._is_update = self._shown = False

    def add(self, data: bytes) -> bytes:
        text = data if self._shown and data.startswith((b"\r", b"\n")) else self._partial + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if end:
            self._is_update = text[end - 1 : end] == b"\r"
        lines, self._partial, self._shown = text[:end], text[end:], False
        if len(self._partial) > self._longest:
            lines += self.finish()
        return _EMPTY_UPDATE.sub(b"", lines) if b"\r" in lines else lines

    def update(self) -> bytes:
        if self._shown or not (self._is_update and self._partial):
            return b""
        self._shown = True
        return self._partial + b"\r"

    def finish(self) -> bytes:
        rest = b"\n" if self._shown else self._partial and self._partial + b"\n"
        self._partial, self._is_update, self._shown = b"", False, False
        return rest
