"""Sets environment variables in a process that has threads, as every Ray worker does.

NCCL and torch take some settings in no other way.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator, Mapping

#: All that C's `environ` has ever pointed to. A thread may still be reading any of it.
_never_freed: list[object] = []


def update(variables: Mapping[str, str]) -> None:
    """As `os.environ.update`, but safe while another thread is in C's `getenv`.

    To add a name, glibc before 2.41 frees the array that such a thread is reading. So the names
    go into a copy of the array first, in which glibc then only replaces the values.
    """
    if new := [os.fsencode(f"{name}=") for name in variables if name not in os.environ]:
        environ = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ")
        old = ctypes.cast(environ, ctypes.POINTER(ctypes.c_void_p))
        entries = list(itertools.takewhile(bool, map(old.__getitem__, itertools.count())))
        added = [ctypes.create_string_buffer(entry) for entry in new]
        entries += map(ctypes.addressof, added)
        array = (ctypes.c_void_p * (len(entries) + 1))(*entries)
        _never_freed.append((array, added))
        environ.value = ctypes.addressof(array)
    os.environ.update(variables)


def set_defaults(variables: Mapping[str, str]) -> None:
    update({name: value for name, value in variables.items() if name not in os.environ})


@contextlib.contextmanager
def changed(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` inside the `with` block, and restore the previous values after it."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        update(before)
