"""A fake of torch's `nccl2` for a host with no GPU. It behaves as NCCL, and sends through Gloo.

- A collective returns at once. A small send, or a broadcast's root, even ends without its peers.
- It fails late, in a watchdog, which ends the process unless TORCH_NCCL_ASYNC_ERROR_HANDLING is 2.
  Then the communicator is aborted: waits end without an error, and tensors keep their old values.
- Only an abort frees a waiting rank. It notices a dead peer on another host, and none on its own.
- Ranks that disagree on a collective hang.
- With TORCH_NCCL_ENABLE_TIMING, its records say for how long each collective was on the GPU.
- torch's own hook records it, under the name `nccl2`, and its messages are those of torch 2.16.

It says nothing of speed, or of what NCCL and CUDA really do beyond this list.
"""

import atexit
import bisect
import collections
import datetime
import os
import pickle
import queue
import threading
import time
import types
import zlib
from pathlib import Path

import rehearsal_gpu as gpu
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ErrorType
from torch.utils._pytree import tree_leaves, tree_map_only

from kubecollective_worker import backends
from kubecollective_worker.backends import cuda
from kubecollective_worker.backends.base import GroupOptions

WATCHDOG_SECONDS = 0.2
EAGER_BYTES = 4096
REMOTE_ERROR = "remote process exited or there was a network error"
#: When each of the latest collectives was queued, and its milliseconds on the GPU.
DURATIONS = collections.deque(maxlen=4000)


class Work(dist.Work):
    def __init__(self, communicator, outputs):
        super().__init__()
        self.kernel, self.outputs = gpu.Kernel(communicator), outputs
        self.began, self.returns_early, self.succeeded = time.monotonic(), False, False
        self._data, self._result = torch.futures.Future(), torch.futures.Future()
        self._recorded = threading.Lock()

    def end(self, write=None):
        """Without `write`, it was aborted."""

        def succeed():
            write()
            self.succeeded = True

        if self.kernel.end(succeed if write else lambda: None):
            self._data.set_result(self.outputs)

    def is_completed(self):
        """The flight recorder learns of the end only when somebody asks, as the watchdog does."""
        if self.succeeded and self._recorded.acquire(blocking=False):
            self._result.set_result(0)
        return self._data.done()

    def wait(self, timeout=None):
        if not self.returns_early:
            self.kernel.wait()
        return True

    def result(self):
        return self.outputs

    def get_future(self):
        return self._data

    def get_future_result(self):
        return self._result


class ProcessGroupNCCL(Backend):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._timeout = options._timeout.total_seconds()
        self._mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
        self._sequence, self._error, self._peer_lost = 0, ErrorType.SUCCESS, False
        self._works, self._stream, self._closed = [], queue.Queue(), threading.Event()
        die_if_told(rank)
        never, self._disconnect = datetime.timedelta(days=1), []
        self._gloo = backends.named("gloo").create_group(
            GroupOptions("bytes", store, rank, size, None, never), self._disconnect.append
        )
        log_connections(rank, size)
        threading.Thread(target=self._carry_in_order, daemon=True).start()
        threading.Thread(target=self._watchdog, daemon=True).start()

    def getBackendName(self):
        return "nccl2"

    def _get_sequence_number_for_group(self):
        return self._sequence

    def eager_connect_single_device(self, device):
        gpu.bind(device.index)

    @property
    def options(self):
        return self.Options(_timeout=datetime.timedelta(seconds=self._timeout))

    def set_timeout(self, timeout):
        self._timeout = timeout.total_seconds()

    def get_error(self):
        return self._error

    def abort(self):
        if self._error == ErrorType.SUCCESS:
            self._error = ErrorType.COMM_ERROR
        self._closed.set()
        for work in list(self._works):
            work.end()
        for disconnect in self._disconnect:
            disconnect()
        self._stream.put(None)

    def shutdown(self):
        if not self._closed.is_set():
            for work in list(self._works):
                work.kernel.wait()
            self._stream.put(None)
            self._stream.join()
            self._closed.set()

    def allreduce(self, tensors, options):
        return self._collective("allreduce", options, tensors)

    def broadcast(self, tensors, options):
        eager = options.rootRank == self.rank() and tensors[0].nbytes <= EAGER_BYTES
        return self._collective("broadcast", options, tensors, eager=eager)

    def reduce(self, tensors, options):
        return self._collective("reduce", options, tensors)

    def allgather(self, outputs, inputs, options):
        return self._collective("allgather", options, outputs, inputs)

    def all_gather_single(self, output, tensor, options):
        return self._collective("all_gather_single", options, output, tensor)

    def reduce_scatter_single(self, output, tensor, options):
        return self._collective("reduce_scatter_single", options, output, tensor)

    def barrier(self, options):
        total = dist.AllreduceOptions()
        total.asyncOp = True  # A barrier does block its caller.
        return self._collective("allreduce", total, [torch.zeros(1)])

    def send(self, tensors, peer, tag):
        return self._point_to_point("send", tensors, peer, tensors[0].nbytes <= EAGER_BYTES)

    def recv(self, tensors, peer, tag):
        return self._point_to_point("recv", tensors, peer, eager=False)

    def _collective(self, name, options, *arguments, eager=False):
        self._admit(arguments)
        self._sequence += 1
        if not all(tensor.is_contiguous() for tensor in tree_leaves(arguments)):
            raise ValueError("Tensors must be contiguous")
        blocking, options.asyncOp = not options.asyncOp, True
        work, staged, write = self._begin(arguments, eager)
        DURATIONS.append(duration := [time.time_ns(), None])
        work.returns_early = blocking and gpu.defer(work.outputs, work.kernel)
        call = zlib.crc32(repr((name, [each.nbytes for each in tree_leaves(staged)])).encode())

        def carry():
            began = time.monotonic()
            calls = torch.tensor([call, -call])
            self._gloo.allreduce([calls], op=dist.ReduceOp.MAX).wait()
            if calls.sum():
                self._closed.wait()
            getattr(self._gloo, name)(*staged, options).wait()
            duration[1] = 1000 * (time.monotonic() - began)
            work.end(write)

        self._stream.put(carry)
        return work

    def _point_to_point(self, name, tensors, peer, eager):
        self._admit(tensors)
        work, (staged,), write = self._begin((tensors,), eager)

        def carry():
            getattr(self._gloo, name)(staged, peer, 0).wait()
            work.end(write)

        self._stream.put(carry)
        return work

    def _admit(self, arguments):
        if any(getattr(tensor, "left_on_the_host", False) for tensor in tree_leaves(arguments)):
            raise RuntimeError("No backend type associated with device type cpu")
        gpu.check()
        if self._error == ErrorType.TIMEOUT:
            raise dist.DistBackendError("NCCL operation timed out")
        if self._error != ErrorType.SUCCESS:
            raise RuntimeError("NCCL communicator was aborted after a previous error")

    def _begin(self, arguments, eager):
        """Gloo works on copies. The outputs, which come first, change only if it succeeds."""
        staged = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
        work = Work(self, tree_leaves(arguments[0]))
        aliases = [tensor.data for tensor in work.outputs]

        def write():
            for alias, result in zip(aliases, tree_leaves(staged[0]), strict=True):
                alias.copy_(result)

        self._works.append(work)
        if eager:
            work.end(lambda: None)
        if self._closed.is_set():
            work.end()
        return work, staged, write

    def _carry_in_order(self):
        while carry := self._stream.get():
            try:
                carry()
            except RuntimeError:
                self._peer_lost = True
            self._stream.task_done()
        self._stream.task_done()

    def _watchdog(self):
        rank = self.rank()
        while not self._closed.wait(WATCHDOG_SECONDS):
            while self._works and self._works[0].is_completed():
                del self._works[0]
            waited = time.monotonic() - self._works[0].began if self._works else 0
            if waited > self._timeout:
                self._fail(
                    ErrorType.TIMEOUT,
                    f"Operation timed out after {waited * 1000:.0f} ms",
                    "timeout - timeout watchdog detected operation timeout",
                )
            elif self._peer_lost and "NCCL_HOSTID" in os.environ:
                self._fail(
                    ErrorType.COMM_ERROR,
                    f"nccl hit async error on rank {rank}: {REMOTE_ERROR}",
                    f"error - nccl hit async error: {REMOTE_ERROR}",
                )

    def _fail(self, error, logged, reason):
        self._error = error
        os.write(2, f"[TC] {logged}\n".encode())
        if self._mode != "2":
            os.write(2, f"[TC] Aborting process on rank {self.rank()} due to {reason}\n".encode())
            os.abort()
        self.abort()


def die_if_told(rank):
    """A test injects this fault with a file in the run folder."""
    order = Path(os.environ.get("KUBECOLLECTIVE_RUN_DIR", ""), f"die-as-rank-{rank}")
    if order.exists():
        order.unlink()
        os.write(2, b"dying as NCCL connects\n")
        os.kill(os.getpid(), 9)


def log_connections(rank, size):
    if os.environ.get("NCCL_DEBUG") == "INFO":
        way = "[send] via NET/Socket/0" if "NCCL_HOSTID" in os.environ else "via P2P/CUMEM"
        lines = [
            "Using network Socket",
            f"Channel 00/0 : {rank}[0] -> {(rank + 1) % size}[0] {way}",
        ]
        with open(os.environ.get("NCCL_DEBUG_FILE", "/dev/stdout"), "a") as log:
            log.writelines(f"host:1:1 [0] NCCL INFO {line}\n" for line in lines)


def create(store, rank, size, timeout):
    if not gpu.reserved_memory():  # A job's script cannot bind a GPU that torch does not see.
        gpu.bind(int(os.environ.get("LOCAL_RANK", 0)) % gpu.count())
    return ProcessGroupNCCL(store, rank, size, ProcessGroupNCCL.Options(_timeout=timeout))


def with_durations(dump):
    """torch's hook asks only a backend in C++ for durations."""

    def dump_with_durations(with_entries, with_stacks, only_unfinished, *backend):
        text = dump(with_entries, with_stacks, only_unfinished, *backend)
        if only_unfinished or backend != ("nccl2",):
            return text
        if os.environ.get("TORCH_NCCL_ENABLE_TIMING") != "1":
            return text
        records, durations = pickle.loads(text), list(DURATIONS)
        for entry in records.get("entries", ()):
            index = bisect.bisect(durations, entry["time_created_ns"], key=lambda each: each[0])
            if entry["retired"] and index < len(durations) and not entry["is_p2p"]:
                entry["duration_ms"] = durations[index][1]
        return pickle.dumps(records)

    return dump_with_durations


def install():
    c10d = torch._C._distributed_c10d
    c10d._dump_fr_trace = with_durations(c10d._dump_fr_trace)
    atexit.register(backends.named("gloo").before_exit)  # for the runs under real torchrun
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.register_backend("nccl", create, devices=["cpu"])
    for name, function in list(vars(cuda).items()):
        if isinstance(function, types.FunctionType) or function is cuda.SideCopy:
            setattr(cuda, name, getattr(gpu, name))
