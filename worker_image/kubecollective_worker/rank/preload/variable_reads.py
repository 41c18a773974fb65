"""Finds the environment variables that Python code reads.

tqdm and others go through all variables, for those with their prefix. That reads none of the rest,
so a name from such a listing counts only once it has matched, or if it is kept.
"""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class VariableReads:
    def __init__(self, on_read: Callable[[str], None]) -> None:
        #: All that were read, whether or not they are set.
        self.names: set[str] = set()
        self._on_read: Callable[[str], None] | None = on_read
        self._new: set[str] = set()
        self._listed: list[weakref.ref[_Listed]] = []
        self._plain: Any = type(os.environ)
        reads = self

        class Watched(self._plain):  # type: ignore[misc,name-defined]
            def __getitem__(self, name: Any) -> Any:
                if type(name) is not _Listed:
                    reads.note(os.fsdecode(name))
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[Any]:
                for name in super().__iter__():
                    yield reads.listed(name, name) if isinstance(name, str) else name

        os.environ.__class__ = os.environb.__class__ = Watched

    def note(self, variable: str) -> None:
        if self._on_read:
            self._new.add(variable)
            self._on_read(variable)

    def listed(self, text: str, variable: str) -> _Listed:
        name = _Listed(text)
        name.variable, name.reads = variable, self
        self._listed.append(weakref.ref(name))
        return name

    def take(self) -> tuple[set[str], bool]:
        """Those that were read since the last call, and whether all were listed."""
        if any(name() for name in self._listed):
            gc.collect()
        for kept in filter(None, (name() for name in self._listed)):
            self.note(kept.variable)
        read, were_listed = self._new, bool(self._listed)
        self.names |= read
        self._new, self._listed = set(), []
        return read, were_listed

    def close(self) -> None:
        os.environ.__class__ = os.environb.__class__ = self._plain
        self.names |= self._new
        self._on_read = None


class _Listed(str):
    """A variable's name from a listing, perhaps in another case."""

    variable: str
    reads: VariableReads
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return self._matched(super().__eq__(other) is True)

    def __contains__(self, part: Any) -> bool:
        return self._matched(super().__contains__(part))

    def startswith(self, *arguments: Any) -> bool:
        return self._matched(super().startswith(*arguments))

    def lower(self) -> str:
        return self.reads.listed(super().lower(), self.variable)

    def upper(self) -> str:
        return self.reads.listed(super().upper(), self.variable)

    def _matched(self, matched: bool) -> bool:
        if matched:
            self.reads.note(self.variable)
        return matched
