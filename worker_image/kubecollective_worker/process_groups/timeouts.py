"""Lifts torch's timeout for collectives, so that ranks can wait for one that is in a debugger.

A collective keeps the timeout with which it began, and the peers of a rank begin theirs just as it
stops. So this is done when a process group is made, and only where the agent can see the group's
collectives: `agent.lifted_waits` enforces the timeout instead, and the coordinator knows of
prompts. Gloo's sends and receives, which the agent does not see, keep their timeout.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import tokenize
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import constants
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker import backends
from kubecollective_worker.backends import recorder
from kubecollective_worker.backends.base import named_groups
from kubecollective_worker.host import rundir

#: A breakpoint can wait for a night. A hang that the agent cannot see lasts no longer than that.
LIFTED = timedelta(hours=12)

#: For each lifted group, the timeouts that its `_parts` had.
_before_lifting: weakref.WeakKeyDictionary[Any, list[timedelta | None]]
_before_lifting = weakref.WeakKeyDictionary()


def lift(group: Any) -> None:
    """Raise the group's timeout to `LIFTED`, if the agent would see it hang."""
    parts = _parts(group)
    has_probe = rundir.process_file(os.getpid(), "sock").exists()  # A forked child has none.
    if not (has_probe and all(map(_is_counted, parts))):
        return
    try:
        rundir.process_file(os.getpid(), "lifted").touch()
    except OSError:
        return
    timeouts = [_timeout(part) for part in parts]
    _before_lifting.setdefault(group, timeouts)
    for part, timeout in zip(parts, timeouts, strict=True):
        if not timeout or timeout < LIFTED:
            _set_timeout(part, LIFTED)


def own_seconds() -> dict[str, float]:
    """By name, the timeout that each lifted group would have otherwise."""
    return {
        name: max(filter(None, timeouts), default=constants.default_pg_timeout).total_seconds()
        for name, group in named_groups().items()
        if (timeouts := _before_lifting.get(group))
    }


@contextlib.contextmanager
def unlifted() -> Iterator[None]:
    """For connecting kept groups again, which gives sends and receives the present timeout."""
    lifted = [
        (part, timeout)
        for group, timeouts in list(_before_lifting.items())
        if group in c10d._world.pg_map
        for part, timeout in zip(_parts(group), timeouts, strict=False)
        if timeout and _timeout(part) == LIFTED
    ]
    for part, timeout in lifted:
        _set_timeout(part, timeout)
    try:
        yield
    finally:
        for part, _ in lifted:
            _set_timeout(part, LIFTED)


def lift_new_groups(wanted: Callable[[Any], bool]) -> None:
    """From now on, lift the timeout of each process group that torch makes, if it is `wanted`."""
    register = c10d._register_process_group

    def register_and_lift(name: str, group: Any) -> None:
        register(name, group)
        if wanted(group):
            lift(group)

    c10d._register_process_group = register_and_lift


def is_default(group: Any) -> bool:
    """Whether a group's timeout is one that torch gives when the user gives none."""
    defaults = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
    return all(_timeout(part) in filter(None, defaults) for part in _parts(group))


class BreakpointSearch:
    """Tells whether an imported module of the user's own calls `breakpoint()`."""

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._searched: set[str] = set()
        self._found = False

    def found(self) -> bool:
        for module in list(sys.modules.values()):
            with contextlib.suppress(AttributeError, OSError):
                # A lazy module would be imported by an ordinary look at its attributes.
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str) and file not in self._searched:
                    self._searched.add(file)
                    if self._is_users(file) and not file.endswith(".so"):
                        self._found |= calls_breakpoint(Path(file).read_bytes())
        return self._found


def calls_breakpoint(source: bytes) -> bool:
    """Comments, strings and methods of that name do not count."""
    if b"breakpoint(" not in source:
        return False
    try:
        words = [token.string for token in tokenize.tokenize(io.BytesIO(source).readline)]
    except (SyntaxError, ValueError, tokenize.TokenError):
        return False
    return any(
        before not in (".", "def") and (word, after) == ("breakpoint", "(")
        for before, word, after in zip(words, words[1:], words[2:], strict=False)
    )


def _is_counted(part: Any) -> bool:
    """Whether `progress.pending` knows the collectives of this backend."""
    if hasattr(part, "collective_seconds"):  # The ray backend counts them itself.
        return True
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(part.name().startswith(backends.NAMES)) and recorder.is_on(part.name())
    return False


def _parts(group: Any) -> list[Any]:
    """The backend for each kind of device. A group without one cannot run collectives."""
    try:
        return [group._get_backend(device) for device in group._device_types]
    except (AttributeError, RuntimeError):
        return []


def _set_timeout(part: Any, timeout: timedelta) -> None:
    if hasattr(part, "collective_seconds"):  # the ray backend
        part.collective_seconds = timeout.total_seconds()
    else:
        with contextlib.suppress(AttributeError, RuntimeError):  # Its timeout then stays.
            (getattr(part, "set_timeout", None) or part._set_default_timeout)(timeout)


def _timeout(part: Any) -> timedelta | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        if hasattr(part, "collective_seconds"):
            return timedelta(seconds=part.collective_seconds)
        timeout: timedelta = part.options._timeout
        return timeout
    return None
