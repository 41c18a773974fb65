"""Makes text from users' programs and from Ray fit for a status, an Event or a log."""

from __future__ import annotations

import re

_TERMINAL_CODES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours, and moves of the cursor
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # links and titles
    r"|\x1b[()][0-~]"  # character sets
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
)


def plain(text: str) -> str:
    """Remove terminal codes, and escape what UTF-8 cannot hold, such as an undecodable name."""
    return _TERMINAL_CODES.sub("", text).encode(errors="backslashreplace").decode()
