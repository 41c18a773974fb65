"""What each rank does in the soak: rounds of checked communication, and the faults it is dealt.

This is the job's script, and the warm group's actor and function. It is copied to a folder that
the soak shares with all pods, so it imports nothing of ours. Ranks append what they see to one
file there, at once: a return value or a printed line would be lost with the process or the pod.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "SOAK_FOLDER"
#: The files in the shared folder: the ranks' records, the current `Order`, and the sign that a
#: call which repeats its round may end.
RECORDS, ORDER, RELEASED = "records", "order", "released"
#: The kinds of record.
STARTED, WAITING, INJECTED, ROUND = "started", "waiting", "injected", "round"
WRONG, OVERLAP = "wrong", "overlap"

STEPS = 20
SIZE = 256
_PAUSE_SECONDS = 0.3
_FOR_EVER = 3600
_SIGNALS = {"kill": signal.SIGKILL, "crash": signal.SIGSEGV, "stop": signal.SIGSTOP}


@dataclass(frozen=True)
class Record:
    kind: str
    epoch: int
    rank: int
    time: float
    text: str = ""


@dataclass(frozen=True)
class Order:
    """The ranks' part in one fault."""

    number: int = 0
    #: The epoch in which it was dealt.
    epoch: int = 0
    #: These ranks take the action before the all-reduce with the number `step`.
    action: str = ""
    ranks: tuple[int, ...] = ()
    step: int = 0
    #: This rank takes a second action, as the next epoch starts or, for "kill soon", on a timer.
    #: With "wait" it keeps the recovery from ending, for the soak to strike during it.
    second_action: str = ""
    second_rank: int = 0

    @classmethod
    def read(cls) -> Order:
        return cls(**json.loads((_folder() / ORDER).read_text()))


@dataclass(frozen=True)
class Rank:
    rank: int
    epoch: int
    device: Any = None

    def record(self, kind: str, text: str = "") -> None:
        line = json.dumps(asdict(Record(kind, self.epoch, self.rank, time.time(), text)))
        with (_folder() / RECORDS).open("a") as file:
            file.write(f"{line}\n")

    def start(self) -> None:
        """Record the start of an epoch, and take the action that was ordered for it, once."""
        self.record(STARTED)
        order = Order.read()
        mine = order.second_rank == self.rank and order.second_action in ("kill", "hang", "wait")
        taken = _folder() / f"taken-{order.number}"
        if mine and self.epoch > order.epoch and not taken.exists():
            taken.touch()
            self._act(order.second_action)

    def round(self, salt: int, order: Order) -> None:
        """Exchange a message with each neighbour, and make the all-reduces.

        The values depend on the salt, the step and the rank, so a message or a collective that
        pairs with one of another call, attempt or step gives a wrong value.
        """
        import torch.distributed as dist

        acts = self.rank in order.ranks
        while _waiting_threads:
            go, thread = _waiting_threads.pop()
            go.set()
            thread.join()
        self._exchange(salt)
        for step in range(STEPS):
            due = order.action if step == order.step else ""
            if due and order.second_action == "kill soon" and order.second_rank == self.rank:
                threading.Timer(0.015 * step, self._act, ["kill"]).start()
            if due and acts and due not in _LEFT_BEHIND:
                self._act(due)
            if due == "hang in new_group":
                dist.barrier(dist.new_group())
            size = 8 if acts and due == "wrong size" else SIZE
            values = self._tensor((salt + step) * (self.rank + 1), size)
            dist.all_reduce(values)
            # With unequal sizes too: that may raise, but must not return wrong values.
            total = (salt + step) * sum(range(1, dist.get_world_size() + 1))
            self._check(values, total, f"all-reduce {step}")
        if acts and order.action in _LEFT_BEHIND:
            self._act(order.action)
        self.record(ROUND)

    def agree(self, value: int) -> bool:
        """Whether every rank has this value."""
        import torch.distributed as dist

        bounds = self._tensor(value, 2)
        bounds[1] = -value
        dist.all_reduce(bounds, dist.ReduceOp.MAX)
        return not bounds.sum().item()

    def _exchange(self, salt: int) -> None:
        import torch.distributed as dist

        left, right = self._neighbours()
        if left == self.rank:  # An elastic role has shrunk to one rank.
            return
        sent, received = self._tensor(salt + self.rank), self._tensor(0)
        steps = [lambda: dist.send(sent, right), lambda: dist.recv(received, left)]
        for step in reversed(steps) if self.rank % 2 else steps:
            step()
        self._check(received, salt + left, f"the message from rank {left}")

    def _act(self, action: str) -> None:
        self.record(WAITING if action == "wait" else INJECTED, action)
        if action in _SIGNALS:
            signal.raise_signal(_SIGNALS[action])
        elif action in ("hang", "hang in new_group", "wait"):
            time.sleep(_FOR_EVER)
        elif action == "storage error":  # It reads as the error that a dead peer causes.
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer: shard 7")
        elif action == "exit":
            os._exit(0)
        elif action == "kill subreaper":
            os.kill(os.getppid(), signal.SIGKILL)
        elif action in _LEFT_BEHIND:
            self._leave_behind(action)
        if action in ("raise", "send and raise"):
            raise ValueError("injected")

    def _leave_behind(self, action: str) -> None:
        """Begin work that no peer matches in this round, and that would fit one in the next."""
        import torch.distributed as dist

        left, right = self._neighbours()
        stale = self._tensor(-1)
        if action == "stale receive":
            _unfinished.append(dist.irecv(stale, left))
        elif action == "stale all-reduce":
            _unfinished.append(dist.all_reduce(stale, async_op=True))
        elif action == "stale thread":
            go = threading.Event()

            def send_in_next_round() -> None:
                go.wait()
                _unfinished.append(dist.isend(stale, right))

            thread = threading.Thread(target=send_in_next_round, daemon=True)
            thread.start()
            _waiting_threads.append((go, thread))
        else:
            _unfinished.append(dist.isend(stale, right))

    def _neighbours(self) -> tuple[int, int]:
        import torch.distributed as dist

        return (self.rank - 1) % dist.get_world_size(), (self.rank + 1) % dist.get_world_size()

    def _tensor(self, value: int, size: int = SIZE) -> Any:
        import torch

        return torch.full((size,), value, dtype=torch.int64, device=self.device)

    def _check(self, values: Any, expected: int, what: str) -> None:
        if wrong := [value for value in values.tolist() if value != expected]:
            self.record(WRONG, f"rank {self.rank} got {wrong[0]} for {expected} in {what}")


#: The actions that come at the end of a round.
_LEFT_BEHIND = ("stale send", "stale receive", "stale all-reduce", "stale thread", "send and raise")
#: Holds their work, which Gloo would cancel if it were garbage.
_unfinished: list[object] = []
_waiting_threads: list[tuple[threading.Event, threading.Thread]] = []


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


class Actor:
    """Starts each epoch of a warm rank: in the constructor, or else when it has formed again."""

    def __init__(self, ctx: Any) -> None:
        self._epoch = 0
        self.on_formed(ctx)

    def on_formed(self, ctx: Any) -> None:
        if self._epoch != ctx.epoch:
            self._epoch = ctx.epoch
            Rank(ctx.rank, ctx.epoch).start()


def call(ctx: Any, salt: int, order: Order, until_released: bool = False) -> int:
    """Make one round on a warm rank, or as many as come before the release. Returns `salt`."""
    rank, rounds = Rank(ctx.rank, ctx.epoch, ctx.device), 1
    rank.round(salt, order)
    while until_released:
        released = (_folder() / RELEASED).exists()
        if rank.agree(released) and released:
            break
        time.sleep(_PAUSE_SECONDS)
        rank.round(salt + rounds * STEPS, Order())
        rounds += 1
    return salt


def begin_attempt(rank: Rank) -> int:
    """Lock a file for this attempt, and record each rank of another attempt that still has its own.

    The kernel holds a lock until all processes that share the returned descriptor have ended, so
    this also finds one that is stopped, or that has lost its parent.
    """
    own = os.open(_folder() / f"attempt-{rank.epoch}-{rank.rank}", os.O_CREAT | os.O_RDONLY, 0o644)
    fcntl.flock(own, fcntl.LOCK_EX)
    for path in _folder().glob("attempt-*"):
        _, epoch, other = path.name.split("-")
        if int(epoch) == rank.epoch:
            continue
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                what = f"rank {other} of epoch {epoch}, or its child, was still running"
                rank.record(OVERLAP, f"{what} when epoch {rank.epoch} started")
            path.unlink()  # Otherwise each later attempt would report it again.
    return own


def job() -> None:
    """Make rounds for ever, as one rank of a job."""

    def save_and_exit(*_: object) -> None:
        time.sleep(0.5)
        sys.exit(128 + signal.SIGTERM)

    rank = Rank(int(os.environ["RANK"]), int(os.environ["KUBECOLLECTIVE_EPOCH"]))
    lock = begin_attempt(rank)
    # As a real job does, it has a detached child, and takes a while to end after SIGTERM.
    subprocess.Popen(["sleep", "infinity"], pass_fds=[lock], start_new_session=True)
    signal.signal(signal.SIGTERM, save_and_exit)
    rank.start()

    import torch
    import torch.distributed as dist

    backend, index, device = os.environ["KUBECOLLECTIVE_BACKEND"], os.environ["LOCAL_RANK"], None
    if backend == "nccl":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu", int(index))
        if device.type == "cuda":
            torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device)
    rank, salt, done = Rank(rank.rank, rank.epoch, device), rank.epoch << 32, 0
    while True:
        order = Order.read()
        if rank.agree(order.number) and order.epoch == rank.epoch and order.number != done:
            done = order.number
        else:
            order = Order()
        try:
            rank.round(salt := salt + STEPS, order)
        except RuntimeError:
            if order.action == "storage error":  # So only the guilty rank's log reads as a peer's.
                sys.exit("Training has stopped.")
            raise
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    job()
