"""A script that becomes a command with other standard streams: STDIN STDOUT STDERR COMMAND...

The first three are open descriptors. If STDIN is a terminal, it becomes the controlling one, which
turns Ctrl-C into a signal.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import termios

_CANNOT_EXECUTE = 127


def main(descriptors: list[int], argv: list[str]) -> None:
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
    for descriptor in set(descriptors):
        os.close(descriptor)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)  # One that is ignored would stay so.
    try:
        os.execvp(argv[0], argv)
    except (OSError, ValueError) as error:
        print(f"cannot start {argv[0]!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        sys.exit(_CANNOT_EXECUTE)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:4]], sys.argv[4:])
