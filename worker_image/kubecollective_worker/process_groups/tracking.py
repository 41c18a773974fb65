"""Feeds each operation on a communicator's process groups to that group's `Ledger`.

Collectives are seen through torch's hook on a process group, which also fires for those that DDP
and compiled code begin from C++. The hook is not told a message's tag, so `ProcessGroup`'s methods
for sends and receives are wrapped. The `ray` backend calls its ledger itself.

Where torch has no such hook, the methods for collectives are wrapped too, and those that begin in
C++ are only counted, by torch. The role's own group then goes by that count alone: DDP may begin
one collective from C++ on some ranks and from Python on others, and old threads are kept off it.
"""

from __future__ import annotations

import functools
import operator
import re
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from kubecollective_worker import backends
from kubecollective_worker.backends.base import named_groups
from kubecollective_worker.contracts.calls import Tally
from kubecollective_worker.contracts.errors import LeftoverThread, LostProcessGroup
from kubecollective_worker.process_groups import models, origins
from kubecollective_worker.process_groups.ledger import Kind, Ledger

_HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")
#: Hooks run in the order of their ids. An operation that ours refuses must reach no other.
_HOOK_ID = -(2**40)
_NO_COLLECTIVES = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")
_COLLECTIVE_METHODS = re.compile(
    r"_?(all_?(gather|reduce|to_?all)|barrier|broadcast|gather|reduce|scatter)\w*"
)
_UNTAGGED = tuple(backend.name for backend in backends.ALL if not backend.matches_tags)
#: What torch says of a name that no group has, as when a device mesh is of an earlier epoch.
_UNKNOWN_NAME = "Could not resolve the process group registered under the name"

_ledgers: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()
#: The tracker of torch's default process group, which also takes the groups made from that.
_default: Tracker | None = None
#: Its `active` is true while a thread is inside a wrapped send or receive.
_wrapped = threading.local()


class Tracker:
    """The ledgers of one communicator: of its process group, and of those made from that."""

    def __init__(self, world_size: int) -> None:
        _install()
        #: By the name of the group.
        self.ledgers: dict[str, Ledger] = {}
        #: The groups whose ledgers see only the collectives that begin in Python.
        self.partial: set[str] = set()
        self._world_size = world_size
        self._call: str | None = None

    def follow_default_group(self) -> None:
        """Track the default process group that is made next, and each group made from it."""
        global _default
        _default = self

    def add(self, group: Any, name: str, kind: Kind, kept: bool = False) -> None:
        ledger = Ledger(group.rank(), group.size(), kind, kept)
        self.ledgers[name] = _ledgers[group] = ledger
        if self._call is not None:
            ledger.begin_call(self._call)
        if hasattr(group, "observer"):
            group.observer = ledger
        elif _HAS_HOOKS:
            group.register_pre_hook(_HOOK_ID, functools.partial(_before, ledger))
            if kind is Kind.LINK:
                group.register_post_hook(_HOOK_ID, lambda operation: ledger.begun(operation.work))
        else:
            self.partial.add(name)

    def add_kept_groups(self) -> None:
        """Track the last epoch's groups, which have new connections, from their position 0."""
        for name, group in named_groups().items():
            is_role = group is dist.group.WORLD
            self.add(group, name, Kind.ROLE if is_role else Kind.SUBGROUP, kept=not is_role)

    def begin_call(self, call: str) -> None:
        """As `Ledger.begin_call`."""
        self._call = call
        if _default is self:  # Forget the groups that the user has destroyed.
            for name in set(self.ledgers) - named_groups().keys():
                del self.ledgers[name]
                self.partial.discard(name)
        for ledger in list(self.ledgers.values()):
            ledger.begin_call(call)

    def tallied(self, name: str, entered: int) -> bool:
        """Whether a group's tally has all of the collectives that torch counted in this call."""
        if (ledger := self.ledgers.get(name)) is None:
            return False
        return name not in self.partial or (
            ledger.kind is not Kind.ROLE and entered <= ledger.seen_in_call
        )

    def tallies(self) -> dict[str, Tally]:
        """For each group on which this rank has begun anything."""
        found = {name: ledger.tally() for name, ledger in list(self.ledgers.items())}
        found |= {name: found[name]._replace(partial=True) for name in self.partial & found.keys()}
        return {name: tally for name, tally in found.items() if not tally.empty}

    def collectives_in_call(self) -> dict[str, int]:
        """For each group that the running call has used, its count of collectives so far."""
        found = {name: each.collectives_in_call() for name, each in list(self.ledgers.items())}
        return {name: count for name, count in found.items() if count}

    def check_threads(self) -> None:
        """Raise, once, if a thread was refused: its own exception may never be seen."""
        for ledger in list(self.ledgers.values()):
            if thread := ledger.refused_thread:
                ledger.refused_thread = ""
                raise LeftoverThread(
                    f"this call ran, but the thread {thread!r}, which an earlier call left "
                    "running, tried to use the role's process group and got an exception. "
                    f"{LeftoverThread.ADVICE}"
                )

    def close(self, why: str) -> None:
        """Make each later operation on these groups raise, with this message."""
        global _default
        if _default is self:
            _default = None
        for ledger in list(self.ledgers.values()):
            ledger.close(why)

    def _made(self, group: Any, name: str) -> None:
        """A default group that the user makes in place of ours may have other members."""
        world = dist.group.WORLD
        if world is None and group.size() == self._world_size:
            self.add(group, name, Kind.ROLE)
        elif world is not None and world in _ledgers:
            self.add(group, name, Kind.SUBGROUP)


def ledger_of(group: Any) -> Ledger | None:
    return _ledgers.get(group)


def is_lost_group_error(error: BaseException) -> bool:
    """Whether the error comes from using a process group of an epoch that is over.

    torch often fails by itself before any hook runs, in words that do not say so.
    """
    if isinstance(error, LostProcessGroup):
        return True
    if isinstance(error, RuntimeError) and _UNKNOWN_NAME in str(error):
        return True
    ledgers = (
        _ledgers.get(value)
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).startswith("torch.distributed")
        for value in frame.f_locals.values()
        if isinstance(value, dist.ProcessGroup)
    )
    # A link can end while it is in use, and that error is a peer's doing.
    return any(ledger and ledger.lost and ledger.kind is not Kind.LINK for ledger in ledgers)


def _before(ledger: Ledger, operation: Any) -> None:
    name = operation.name.name
    if name not in ("SEND", "RECV"):
        if name not in _NO_COLLECTIVES:
            ledger.collective()
    elif not getattr(_wrapped, "active", False) and operation.root >= 0:  # From compiled code.
        ledger.message(name == "SEND", operation.root, 0, lambda: None)


def _message(
    group: Any, sends: bool, tensors: Any, peer: Any, tag: Any, begin: Callable[[], Any]
) -> Any:
    if (ledger := _ledgers.get(group)) is None or hasattr(group, "observer"):
        return begin()
    try:
        peer, tag = None if peer is None else operator.index(peer), operator.index(tag)
        if tag and group._get_backend(tensors[0].device).name().startswith(_UNTAGGED):
            tag = 0
    except (AttributeError, LookupError, RuntimeError, TypeError):
        return begin()  # torch will say what is wrong with these arguments.
    try:
        _wrapped.active = True
        return ledger.message(sends, peer, tag, begin)
    finally:
        _wrapped.active = False


def _with_ledger(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def collective(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (ledger := _ledgers.get(self)) is None or hasattr(self, "observer"):
            return method(self, *args, **kwargs)
        ledger.collective(tallied=ledger.kind is not Kind.ROLE)
        work = method(self, *args, **kwargs)
        ledger.begun(work)
        return work

    return collective


@functools.cache
def _install() -> None:
    origins.install()
    models.install()
    group_class, register = dist.ProcessGroup, c10d._register_process_group
    torch_send, torch_recv = group_class.send, group_class.recv
    torch_recv_anysource = group_class.recv_anysource

    # The names of these and of their arguments are torch's.
    def send(self: Any, tensors: Any, dstRank: Any, tag: Any) -> Any:
        begin = functools.partial(torch_send, self, tensors, dstRank, tag)
        return _message(self, True, tensors, dstRank, tag, begin)

    def recv(self: Any, tensors: Any, srcRank: Any, tag: Any) -> Any:
        begin = functools.partial(torch_recv, self, tensors, srcRank, tag)
        return _message(self, False, tensors, srcRank, tag, begin)

    def recv_anysource(self: Any, tensors: Any, tag: Any) -> Any:
        begin = functools.partial(torch_recv_anysource, self, tensors, tag)
        return _message(self, False, tensors, None, tag, begin)

    def register_and_track(name: str, group: Any) -> None:
        register(name, group)
        if _default:
            _default._made(group, name)

    group_class.send, group_class.recv, group_class.recv_anysource = send, recv, recv_anysource
    c10d._register_process_group = register_and_track
    if not _HAS_HOOKS:
        for name in filter(_COLLECTIVE_METHODS.fullmatch, dir(group_class)):
            setattr(group_class, name, _with_ledger(getattr(group_class, name)))
