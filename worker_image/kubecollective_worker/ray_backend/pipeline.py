"""Overlaps the stages of a large collective, by keeping a few stripes of it in flight."""

import collections
import mmap
from collections.abc import Callable, Iterable, Iterator

from .channel import Channel, Wait

#: Two blocks of scratch memory.
Buffers = tuple[memoryview, memoryview]
#: The steps of one stripe. Each does some work in the pod, starts messages, and yields their wait.
Steps = Iterator[Wait]


class Pipeline:
    """While the messages of some stripes travel, it runs the next step of another.

    The order of steps depends only on how often each stripe yields, and never on timing. So the
    ranks of a pod reach their barriers in the same order, and pods their messages.
    """

    def __init__(self, channel: Channel) -> None:
        def allocate() -> memoryview:  # A page costs memory only once it is used.
            return memoryview(mmap.mmap(-1, channel.best_bytes, mmap.MAP_PRIVATE))

        self.channel = channel
        self._buffers = [(allocate(), allocate()) for _ in range(channel.best_in_flight)]

    def run(self, stripes: Iterable[Callable[[Buffers], Steps]]) -> None:
        waiting: collections.deque[tuple[Steps, Buffers, Wait]] = collections.deque()
        unstarted, free = iter(stripes), list(self._buffers)
        while True:
            if free and (stripe := next(unstarted, None)):
                buffers = free.pop()
                steps = stripe(buffers)
            elif waiting:
                steps, buffers, wait = waiting.popleft()
                wait()
            else:
                return
            if next_wait := next(steps, None):
                waiting.append((steps, buffers, next_wait))
            else:
                free.append(buffers)
