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

from . import LATEST_COLLECTIVES, device_backend, gloo_mesh, operations
from .agreement import Disagreement, describe, header
from .observer import Observer, observed_collective, observed_message
from .rendezvous import GroupComponents
from .segment import BROKEN, COMPLETED, DESTROYED, ENTERED
from .staging import TensorStaging
from .transport import RecvRequest
from .work import CollectiveQueue, Work

LIVE_GROUPS: list["RayProcessGroup"] = []

_DONE = Work([]).finish()
_names = (f"ray-{number}" for number in itertools.count())
_profiling = torch.autograd._profiler_enabled
_Method = Callable[..., Work]


def _overloaded(options: type) -> Callable[[_Method], _Method]:
    """Support a method's short overloads, like `allreduce(tensor)`, through torch's binding."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
            if args and type(args[-1]) is options and not kwargs:
                return method(self, *args)
            return getattr(dist.ProcessGroup, method.__name__)(self, *args, **kwargs)

        return dispatch

    return decorate


class RayProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, components: GroupComponents) -> None:
        super().__init__(components.layout.rank, components.layout.world_size)
        self.observer: Observer | None = None
        channel = components.collectives.channel
        #: What carries its tensors between pods: "Gloo" or "Ray", or None in one pod.
        self.transport = channel and channel.name
        self._store = store
        self._components: GroupComponents | None = components
        self._layout = components.layout
        self._state = components.state
        self._timeout = self.collective_seconds = components.state.timeout
        self._pending = CollectiveQueue()
        #: The number of the latest asynchronous collective, which may still be in the queue.
        self._last_queued = 0
        self._name = next(_names)
        self._description = "undefined"
        self._device_backend = device_backend.attach(self)
        LIVE_GROUPS.append(self)
        # Re-register each time, so that it runs before the exit handler of a Ray imported since.
        atexit.unregister(_shut_down_all)
        atexit.register(_shut_down_all)

    # Collectives

    @_overloaded(c10d.AllreduceOptions)
    def allreduce(self, tensors: Any, opts: Any) -> Work:
        tensor = _single(tensors)
        return self._call(
            "all_reduce", opts, tensors, operations.reduce, tensor, opts.reduceOp.op, None
        )

    @_overloaded(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Any, opts: Any) -> Work:
        op = opts.reduceOp.op
        return self._call("all_reduce", opts, tensors, operations.all_reduce_coalesced, tensors, op)

    @_overloaded(c10d.ReduceOptions)
    def reduce(self, tensors: Any, opts: Any) -> Work:
        args = (_single(tensors), opts.reduceOp.op, opts.rootRank)
        return self._call("reduce", opts, tensors, operations.reduce, *args)

    @_overloaded(c10d.BroadcastOptions)
    def broadcast(self, tensors: Any, opts: Any) -> Work:
        return self._call(
            "broadcast", opts, tensors, operations.broadcast, _single(tensors), opts.rootRank
        )

    @_overloaded(c10d.AllgatherOptions)
    def allgather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        outputs = _single(outputs)
        return self._call(
            "all_gather", opts, outputs, operations.all_gather, outputs, _single(inputs)
        )

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._call("all_gather", opts, [output], operations.all_gather, output, tensor)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (operations.all_gather, outputs, inputs)
        return self._call("all_gather", opts, outputs, operations.coalesced, *args)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (operations.all_gather, zip(*outputs, strict=True), inputs)
        return self._call(
            "all_gather", opts, [*itertools.chain(*outputs)], operations.coalesced, *args
        )

    @_overloaded(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        args = (operations.reduce_scatter, outputs, inputs, [opts.reduceOp.op] * len(outputs))
        if len(outputs) == len(inputs) == 1:
            return self.reduce_scatter_single(outputs[0], inputs[0], opts)
        return self._call("reduce_scatter", opts, outputs, operations.coalesced, *args)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        args = (output, tensor, _op(opts))
        return self._call("reduce_scatter", opts, [output], operations.reduce_scatter, *args)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        args = (operations.reduce_scatter, outputs, inputs, [_op(opts)] * len(outputs))
        return self._call("reduce_scatter", opts, outputs, operations.coalesced, *args)

    @_overloaded(c10d.GatherOptions)
    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        outputs = outputs[0] if outputs else []
        args = (outputs, _single(inputs), opts.rootRank)
        return self._call("gather", opts, outputs, operations.gather, *args)

    def gather_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        return self._call(
            "gather", opts, [output], operations.gather, output, tensor, opts.rootRank
        )

    @_overloaded(c10d.ScatterOptions)
    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        args = (_single(outputs), inputs[0] if inputs else [], opts.rootRank)
        return self._call("scatter", opts, outputs, operations.scatter, *args)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._call("all_to_all", opts, outputs, operations.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        args = (output, tensor, output_rows, input_rows)
        return self._call("all_to_all", opts, [output], operations.all_to_all_single, *args)

    @_overloaded(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        return self._call("barrier", opts, [], operations.barrier)

    # Their names in earlier versions of torch
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point-to-point

    @observed_message
    def send(self, tensors: Any, destination: int, tag: Hashable = 0) -> Work:
        tensor, staging, transport = (
            _single(tensors),
            TensorStaging(),
            self._usable_components().transport,
        )
        self._check_peer(destination)
        with _profiled("send", tensors):
            data = staging.memory(tensor, write=False)
            transport.send(destination, tag, data, describe(tensor.numel(), tensor.dtype))
        return Work(tensors).finish()

    @observed_message
    def recv(self, tensors: Any, source: int | None, tag: Hashable = 0) -> Work:
        tensor, staging, transport = (
            _single(tensors),
            TensorStaging(),
            self._usable_components().transport,
        )
        if source is not None:
            self._check_peer(source)
        sender = "any rank" if source is None else f"rank {source}"

        def wait(work: Work, seconds: float | None) -> None:
            if not work.done.wait(seconds := seconds or self._timeout):
                waited = f"rank {self.rank()} waited for a message from {sender}"
                transport.leave(BROKEN, f"Timed out after {seconds:g} s: {waited}.")
                work.done.wait()

        def on_received(request: RecvRequest) -> None:
            try:
                if request.error:
                    raise request.error
                staging.commit()
                work.source = request.source or 0
            except Exception as error:
                work.finish(error)
            else:
                work.finish()

        work = Work(tensors, wait)
        with _profiled("recv" if source is not None else "recvAnySource", tensors):
            _synchronize_streams(tensors)
            into, content = (
                staging.memory(tensor, read=False),
                describe(tensor.numel(), tensor.dtype),
            )
            transport.post_recv(RecvRequest(source, tag, into, content, on_received))
        return work

    def recv_anysource(self, tensors: Any, tag: Hashable = 0) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier in which rank 0 names the ranks that did not arrive, with Gloo's messages."""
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
            self._usable_components().transport.leave(BROKEN, reason)
            raise RuntimeError(reason)
        for rank in works:
            self.send(token, rank, tag)

    # Life cycle

    def progress(self) -> tuple[int, int]:
        completed = self._state.completed  # read first, so that it never exceeds `entered`
        return self._get_sequence_number_for_group(), completed

    def abort(self) -> None:
        if components := self._components:
            reason = f"The group was aborted on rank {self.rank()}, as happens when a peer is gone."
            components.transport.leave(BROKEN, reason)

    def shutdown(self) -> None:
        """Finish the queued collectives, leave the group, and release the shared memory."""
        self._pending.close()
        components, self._components = self._components, None
        if components:
            components.transport.leave(DESTROYED, "The group has been destroyed.")
            components.transport.join()
            LIVE_GROUPS.remove(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self.collective_seconds = self._state.timeout = timeout.total_seconds()

    # Methods that a ProcessGroup normally delegates to its registered C++ backends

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
        # On a broken group, a queued collective fails without being entered.
        return max(self._state.entered, 0 if self._state.broken else self._last_queued)

    def _set_sequence_number_for_group(self) -> None:
        """Nothing to do: every rank counts from 0."""

    def eager_connect_single_device(self, device: Any) -> None:
        """Nothing to do: a group is connected from the start."""

    def _start_coalescing(self, device: Any) -> None:
        """Nothing to do: calls are not batched."""

    def _end_coalescing(self, device: Any) -> Work:
        return self._pending.submit(lambda: None, [])

    def _wait_for_pending_works(self) -> None:
        self._pending.drain()

    # Running a collective

    @observed_collective
    def _call(self, name: str, opts: Any, results: Any, prepare: Any, *args: Any) -> Work:
        if _profiling():
            with _profiled(name, args[:1] if results else []):
                return self._start(name, opts, results, prepare, args)
        return self._start(name, opts, results, prepare, args)

    def _start(self, name: str, opts: Any, results: Any, prepare: Any, args: Any) -> Work:
        pending, timeout = self._pending, self.collective_seconds
        if opts is not None and (given := opts.timeout.total_seconds()) > 0:
            timeout = given
        if getattr(opts, "asyncOp", True):
            _synchronize_streams(args)
            self._last_queued = self._get_sequence_number_for_group() + 1
            return pending.submit(lambda: self._run(name, timeout, prepare, args), results)
        with pending.lock:
            if pending.queue:
                pending.drain()
            self._run(name, timeout, prepare, args)
        return _DONE

    def _run(self, name: str, timeout: float, prepare: Any, args: Any) -> None:
        layout, state, counters, transport, collectives = self._usable_components()
        staging, invalid_call, began = TensorStaging(), None, time.time()
        state.timeout = timeout
        state.entered = counters[ENTERED] = state.entered + 1
        try:
            if state.exited:
                state.check_collective()
            try:
                try:
                    operation = prepare(layout, staging, *args)
                except ValueError as error:
                    # Still take part, or the peers would pair this call with our next one.
                    invalid_call = f"{name}, which is invalid: {error}"
                    collectives.barrier(header(invalid_call))
                else:
                    operation(collectives)
            except Disagreement as error:
                mismatch: Exception | None = error
            else:
                mismatch = (
                    RuntimeError(f"Every rank called {invalid_call}.") if invalid_call else None
                )
            if collectives.channel:
                collectives.channel.finish()
        except BaseException as error:
            # This rank is out of step now, so its peers must not wait for it.
            transport.leave(BROKEN, f"The group failed earlier: {error or repr(error)}")
            raise
        state.completed = counters[COMPLETED] = state.entered
        LATEST_COLLECTIVES.append((began, time.time() - began))
        if mismatch:
            raise mismatch
        staging.commit()

    def _usable_components(self) -> GroupComponents:
        components = self._components
        if components is None or self._state.broken:
            raise RuntimeError(self._state.broken or "The group has been destroyed.")
        return components

    def _check_peer(self, rank: int) -> None:
        if not 0 <= rank < self.size() or rank == self.rank():
            raise ValueError(
                f"Rank {self.rank()} cannot exchange messages with rank {rank}: "
                f"name another rank from 0 to {self.size() - 1}."
            )

    def _invalidate_after_fork(self) -> None:
        self._components = None
        self._pending = CollectiveQueue()
        self._state.broken = "The group belongs to the process that this one was forked from."


def _single(items: Any) -> Any:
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


def _synchronize_streams(values: Any) -> None:
    """Wait for the tensors' CUDA streams, which the thread that copies them does not share."""
    if torch.cuda.is_initialized():
        for value in values:
            if isinstance(value, list | tuple):
                _synchronize_streams(value)
            elif isinstance(value, torch.Tensor) and value.is_cuda:
                torch.cuda.current_stream(value.device).synchronize()


def _shut_down_all() -> None:
    for group in list(LIVE_GROUPS):
        entered, completed = group.progress()
        if entered != completed or group._pending.queue:
            group.abort()
        group.shutdown()
    if gateway := sys.modules.get(f"{__package__}.gateway"):
        gateway.finish_all()
    gloo_mesh.finish_all()


def _invalidate_all_after_fork() -> None:
    while LIVE_GROUPS:
        LIVE_GROUPS.pop()._invalidate_after_fork()


os.register_at_fork(after_in_child=_invalidate_all_after_fork)
