"""Shows what ranks print and return, with equal text once: `[ranks 0-3, 5] text`."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kubecollective.client.output import StderrLine
from kubecollective_worker.contracts import debugger
from kubecollective_worker.contracts.ranks import name_ranks

#: How long a line waits for other ranks to print the same.
HOLD_SECONDS = 1.0
_TICK_SECONDS = 0.1
_AT_PROMPT = debugger.NOTICE_MARK.decode()


class Line(NamedTuple):
    text: str
    stderr: bool


class LineMerger:
    """Holds each rank's lines, and gives them out with the ranks that printed the same.

    Each rank's lines keep their order, and each is given out once.
    """

    def __init__(self) -> None:
        #: By rank, its lines and when each arrived. No queue is empty.
        self._queues: dict[int, deque[tuple[float, Line]]] = defaultdict(deque)
        #: By line, how often each rank has it in its queue.
        self._holders: dict[Line, Counter[int]] = defaultdict(Counter)

    def add(self, rank: int, line: Line, now: float) -> None:
        self._queues[rank].append((now, line))
        self._holders[line][rank] += 1

    def take(self, arrived_by: float) -> Iterator[tuple[Line, list[int]]]:
        """Give out all that had arrived by this time, and the later lines that must go with it."""
        while due := {q[0][1] for q in self._queues.values() if q[0][0] <= arrived_by}:
            first: dict[Line, list[int]] = defaultdict(list)
            for rank in sorted(self._queues):
                first[self._queues[rank][0][1]].append(rank)
            # A line waits for the ranks that have it further back, unless every line would.
            free = [line for line, ranks in first.items() if len(ranks) == len(self._holders[line])]
            for line in [line for line in free if line in due] or free or [next(iter(first))]:
                self._remove(line, first[line])
                yield line, first[line]

    def _remove(self, line: Line, ranks: Iterable[int]) -> None:
        holders = self._holders[line]
        for rank in ranks:
            self._queues[rank].popleft()
            holders[rank] -= 1
            if not self._queues[rank]:
                del self._queues[rank]
            if not holders[rank]:
                del holders[rank]
        if not holders:
            del self._holders[line]


class GroupedOutput:
    """An `Output` that prints merged lines while its `with` block runs, and the rest at its end."""

    def __init__(self) -> None:
        self._merger = LineMerger()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._print_until_ended, daemon=True)

    def __call__(self, rank: int, line: str) -> None:
        with self._lock:
            self._merger.add(rank, Line(str(line), type(line) is StderrLine), time.monotonic())
        if _AT_PROMPT in line:  # What was printed before a breakpoint belongs above its prompt.
            self.flush()

    def __enter__(self) -> GroupedOutput:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self.flush()

    def flush(self, held_seconds: float = 0) -> None:
        """Print the lines that have waited this long."""
        with self._lock:
            merged = self._merger.take(time.monotonic() - held_seconds)
            for stderr, lines in itertools.groupby(merged, key=lambda each: each[0].stderr):
                stream = sys.stderr if stderr else sys.stdout
                text = "".join(f"[{name_ranks(ranks)}] {line.text}" for line, ranks in lines)
                encoding = stream.encoding or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()

    def _print_until_ended(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            self.flush(HOLD_SECONDS)


class CellValues(dict[int, str]):
    """By rank, the text of a cell's last expression. Ranks on which that was None are left out."""

    def __init__(self, values: Sequence[str | None]) -> None:
        super().__init__({rank: text for rank, text in enumerate(values) if text is not None})

    def __repr__(self) -> str:
        by_text: dict[str, list[int]] = defaultdict(list)
        for rank, text in self.items():
            by_text[text].append(rank)
        gap = "\n" if any("\n" in text for text in by_text) else " "
        return "\n".join(f"[{name_ranks(ranks)}]{gap}{text}" for text, ranks in by_text.items())
