"""The `ProcessGroup` that torch calls. Its method names and signatures are torch's."""

import atexit
import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import calls, device_backend
from .agreement import Disagreement, describe, header
from .postman import Receipt
from .rendezvous import Membership
from .segment import BROKEN, COMPLETED, DESTROYED, ENTERED
from .staging import Stage
from .work import Sequencer, Work

LIVE_GROUPS: list["RayProcessGroup"] = []

_DONE = Work([]).finish()
_names = (f"ray-{number}" for number in itertools.count())
_profiling = torch.autograd._profiler_enabled
_Method = Callable[..., Work]


def _overloaded(options: type) -> Callable[[_Method], _Method]:
    """Let torch's own binding turn its short forms, like `allreduce(tensor)`, into the full one."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
            if args and type(args[-1]) is options and not kwargs:
                return method(self, *args)
            return getattr(dist.ProcessGroup, method.__name__)(self, *args, **kwargs)

        return dispatch

    return decorate


class RayProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, membership: Membership) -> None:
        super().__init__(membership.layout.rank, membership.layout.world_size)
        self._store = store
        self._membership: Membership | None = membership
        self._layout = membership.layout
        self._roster = membership.roster
        self._timeout = membership.roster.timeout
        self._sequencer = Sequencer()
        self._name = next(_names)
        self._description = "undefined"
        self._device_backend = device_backend.attach(self)
        LIVE_GROUPS.append(self)
        # Again for each group, so that it runs before the exit handler of a Ray imported since.
        atexit.unregister(_leave_all)
        atexit.register(_leave_all)

    # Collectives

    @_overloaded(c10d.AllreduceOptions)
    def allreduce(self, tensors: Any, opts: Any) -> Work:
        tensor = _one(tensors)
        return self._call("all_reduce", opts, tensors, calls.reduce, tensor, opts.reduceOp.op, None)

    @_overloaded(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Any, opts: Any) -> Work:
        op = opts.reduceOp.op
        return self._call("all_reduce", opts, tensors, calls.all_reduce_many, tensors, op)

    @_overloaded(c10d.ReduceOptions)
    def reduce(self, tensors: Any, opts: Any) -> Work:
        args = (_one(tensors), opts.reduceOp.op, opts.rootRank)
        return self._call("reduce", opts, tensors, calls.reduce, *args)

    @_overloaded(c10d.BroadcastOptions)
    def broadcast(self, tensors: Any, opts: Any) -> Work:
        return self._call("broadcast", opts, tensors, calls.broadcast, _one(tensors), opts.rootRank)

    @_overloaded(c10d.AllgatherOptions)
    def allgather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        outputs = _one(outputs)
        return self._call("all_gather", opts, outputs, calls.all_gather, outputs, _one(inputs))

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._call("all_gather", opts, [output], calls.all_gather, output, tensor)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (calls.all_gather, outputs, inputs)
        return self._call("all_gather", opts, outputs, calls.several, *args)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (calls.all_gather, zip(*outputs, strict=True), inputs)
        return self._call("all_gather", opts, [*itertools.chain(*outputs)], calls.several, *args)

    @_overloaded(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        args = (calls.reduce_scatter, outputs, inputs, [opts.reduceOp.op] * len(outputs))
        if len(outputs) == len(inputs) == 1:
            return self.reduce_scatter_single(outputs[0], inputs[0], opts)
        return self._call("reduce_scatter", opts, outputs, calls.several, *args)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        args = (output, tensor, _op(opts))
        return self._call("reduce_scatter", opts, [output], calls.reduce_scatter, *args)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (calls.reduce_scatter, outputs, inputs, [_op(opts)] * len(outputs))
        return self._call("reduce_scatter", opts, outputs, calls.several, *args)

    @_overloaded(c10d.GatherOptions)
    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        outputs = outputs[0] if outputs else []
        args = (outputs, _one(inputs), opts.rootRank)
        return self._call("gather", opts, outputs, calls.gather, *args)

    def gather_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        return self._call("gather", opts, [output], calls.gather, output, tensor, opts.rootRank)

    @_overloaded(c10d.ScatterOptions)
    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        args = (_one(outputs), inputs[0] if inputs else [], opts.rootRank)
        return self._call("scatter", opts, outputs, calls.scatter, *args)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._call("all_to_all", opts, outputs, calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        args = (output, tensor, output_rows, input_rows)
        return self._call("all_to_all", opts, [output], calls.all_to_all_single, *args)

    @_overloaded(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        return self._call("barrier", opts, [], calls.barrier)

    # What earlier versions of torch call them
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Messages

    def send(self, tensors: Any, destination: int, tag: Hashable = 0) -> Work:
        tensor, stage, postman = _one(tensors), Stage(), self._member().postman
        self._check_peer(destination)
        with _profiled("send", tensors):
            data = stage.memory(tensor, write=False)
            postman.send(destination, tag, data, describe(tensor.numel(), tensor.dtype))
        return Work(tensors).finish()

    def recv(self, tensors: Any, source: int | None, tag: Hashable = 0) -> Work:
        tensor, stage, postman = _one(tensors), Stage(), self._member().postman
        if source is not None:
            self._check_peer(source)
        sender = "any rank" if source is None else f"rank {source}"

        def wait(work: Work, seconds: float | None) -> None:
            if not work.done.wait(seconds := seconds or self._timeout):
                waited = f"rank {self.rank()} waited for a message from {sender}"
                postman.leave(BROKEN, f"Timed out after {seconds:g} s: {waited}.")
                work.done.wait()

        def arrived(receipt: Receipt) -> None:
            try:
                if receipt.error:
                    raise receipt.error
                stage.commit()
                work.source = receipt.source or 0
            except Exception as error:
                work.finish(error)
            else:
                work.finish()

        work = Work(tensors, wait)
        with _profiled("recv" if source is not None else "recvAnySource", tensors):
            _await_device(tensors)
            into, content = stage.memory(tensor, read=False), describe(tensor.numel(), tensor.dtype)
            postman.expect(Receipt(source, tag, into, content, arrived))
        return work

    def recv_anysource(self, tensors: Any, tag: Hashable = 0) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier in which rank 0 names the ranks that did not come, in the words of Gloo's."""
        seconds = self._timeout if timeout is None else timeout.total_seconds()
        token, tag = [torch.empty(0, device="cpu")], "monitored barrier"
        if self.rank():
            try:
                self.send(token, 0, tag)
                self.recv(token, 0, tag).wait()
            except RuntimeError as error:
                raise RuntimeError(
                    f"Rank {self.rank()} successfully reached monitoredBarrier, but received "
                    f"errors while waiting for send/recv from rank 0: {error}"
                ) from error
            return
        deadline = time.monotonic() + seconds
        works = {rank: self.recv(token, rank, tag) for rank in range(1, self.size())}
        late = [
            str(rank)
            for rank, work in works.items()
            if not (work.done.wait(max(0, deadline - time.monotonic())) and work.is_success())
        ]
        if late:
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {late[0]}"
            reason = f"[Rank 0]: {who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
            if seconds <= 0:
                reason = "Rank 0 timed out in monitoredBarrier: give a timeout above 0."
            self._member().postman.leave(BROKEN, reason)
            raise RuntimeError(reason)
        for rank in works:
            self.send(token, rank, tag)

    # Life cycle

    def progress(self) -> tuple[int, int]:
        completed = self._roster.completed  # first, so that it is never the greater
        return self._roster.entered, completed

    def abort(self) -> None:
        if membership := self._membership:
            reason = f"The group was severed on rank {self.rank()}, as it is when a peer is gone."
            membership.postman.leave(BROKEN, reason)

    def shutdown(self) -> None:
        """Finish the queued collectives, leave, and let go of the shared memory."""
        self._sequencer.close()
        membership, self._membership = self._membership, None
        if membership:
            membership.postman.leave(DESTROYED, "The group has been destroyed.")
            membership.postman.join()
            LIVE_GROUPS.remove(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._roster.timeout = timeout.total_seconds()

    # What a ProcessGroup otherwise asks of the C++ backends registered with it

    supports_coalescing = supports_splitting = False
    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def _get_backend(self, device: Any) -> "RayProcessGroup":
        return self

    get_backend = _get_backend

    def getBackendName(self) -> str:
        return "ray"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._roster.entered

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def eager_connect_single_device(self, device: Any) -> None:
        """A group is connected from the start."""

    def _start_coalescing(self, device: Any) -> None:
        """Calls run as they come."""

    def _end_coalescing(self, device: Any) -> Work:
        return self._sequencer.submit(lambda: None, [])

    def _wait_for_pending_works(self) -> None:
        self._sequencer.drain()

    # Running a collective

    def _call(self, name: str, opts: Any, results: Any, prepare: Any, *args: Any) -> Work:
        if _profiling():
            with _profiled(name, args[:1] if results else []):
                return self._start(name, opts, results, prepare, args)
        return self._start(name, opts, results, prepare, args)

    def _start(self, name: str, opts: Any, results: Any, prepare: Any, args: Any) -> Work:
        sequencer, timeout = self._sequencer, self._timeout
        if opts is not None and (given := opts.timeout.total_seconds()) > 0:
            timeout = given
        if getattr(opts, "asyncOp", True):
            _await_device(args)
            return sequencer.submit(lambda: self._run(name, timeout, prepare, args), results)
        with sequencer.turn:
            if sequencer.queue:
                sequencer.drain()
            self._run(name, timeout, prepare, args)
        return _DONE

    def _run(self, name: str, timeout: float, prepare: Any, args: Any) -> None:
        layout, roster, counters, postman, collectives = self._member()
        stage, refusal = Stage(), None
        roster.timeout = timeout
        roster.entered = counters[ENTERED] = roster.entered + 1
        try:
            if roster.departed:
                roster.check_collective()
            try:
                try:
                    step = prepare(layout, stage, *args)
                except ValueError as error:
                    # Take part all the same. The others would pair this call with our next one.
                    refusal = f"{name}, which is invalid: {error}"
                    collectives.barrier(header(refusal))
                else:
                    step(collectives)
            except Disagreement as error:
                problem: Exception | None = error
            else:
                problem = RuntimeError(f"Every rank called {refusal}.") if refusal else None
            if layout.relayed:
                collectives.settle()
        except BaseException as error:
            # This rank is out of step now, so its peers must not wait for it.
            postman.leave(BROKEN, f"The group failed earlier: {error or repr(error)}")
            raise
        roster.completed = counters[COMPLETED] = roster.entered
        if problem:
            raise problem
        stage.commit()

    def _member(self) -> Membership:
        membership = self._membership
        if membership is None or self._roster.broken:
            raise RuntimeError(self._roster.broken or "The group has been destroyed.")
        return membership

    def _check_peer(self, rank: int) -> None:
        if not 0 <= rank < self.size() or rank == self.rank():
            raise ValueError(
                f"Rank {self.rank()} cannot exchange messages with rank {rank}: "
                f"name another rank from 0 to {self.size() - 1}."
            )

    def _disown(self) -> None:
        self._membership = None
        self._sequencer = Sequencer()
        self._roster.broken = "The group belongs to the process that this one was forked from."


def _one(items: Any) -> Any:
    if len(items) != 1:
        raise ValueError(f"The ray backend takes one tensor for each call, not {len(items)}.")
    return items[0]


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else opts.reduceOp.op


def _profiled(name: str, tensors: Any) -> Any:
    if not _profiling():
        return contextlib.nullcontext()
    inputs = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return torch._C._profiler._RecordFunctionFast(f"ray:{name}", inputs)


def _await_device(values: Any) -> None:
    """Another thread will copy these tensors, and it does not share the caller's CUDA stream."""
    if torch.cuda.is_initialized():
        for value in values:
            if isinstance(value, list | tuple):
                _await_device(value)
            elif isinstance(value, torch.Tensor) and value.is_cuda:
                torch.cuda.current_stream(value.device).synchronize()


def _leave_all() -> None:
    for group in list(LIVE_GROUPS):
        entered, completed = group.progress()
        if entered != completed or group._sequencer.queue:
            group.abort()
        group.shutdown()
    if gateway := sys.modules.get(f"{__package__}.gateway"):
        gateway.finish_all()


def _disown_all() -> None:
    while LIVE_GROUPS:
        LIVE_GROUPS.pop()._disown()


os.register_at_fork(after_in_child=_disown_all)
