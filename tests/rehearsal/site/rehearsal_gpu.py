"""The rehearsal's fake GPUs. Tensors stay on the CPU; only the queue and failure are simulated."""

import mmap
import os
import threading

import torch

ASSERT = "CUDA error: device-side assert triggered\nCompile with `TORCH_USE_CUDA_DSA`."

_lock = threading.Lock()
_contexts = {}
_queued = set()
_failed = False


class Kernel:
    """Work on the GPU. No signal ends a wait for it, and one that is aborted ends without error."""

    def __init__(self, communicator):
        self._owner = (communicator, threading.get_ident())
        self._ended = torch.futures.Future()
        with _lock:
            others = [kernel._owner for kernel in _queued]
            _queued.add(self)
        if any(c is not communicator and thread != self._owner[1] for c, thread in others):
            # On real GPUs this deadlocks now and then. Here it fails every time.
            os.write(2, b"Two threads used two NCCL communicators at once.\n")
            os._exit(70)

    def end(self, write=lambda: None):
        """Only the first end counts, so an aborted kernel never writes its data later."""
        with _lock:
            if self not in _queued:
                return False
            write()
            _queued.remove(self)
        self._ended.set_result(None)
        return True

    def wait(self):
        self._ended.wait()


class Unwritten(torch.Tensor):
    """A tensor that a queued kernel will write. Using it waits, as later work on a stream does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        for each in torch.utils._pytree.tree_leaves((args, kwargs)):
            if type(each) is cls:
                each.kernel.wait()
                each.__class__ = torch.Tensor
                del each.kernel
        check()
        return function(*args, **kwargs or {})


def defer(tensors, kernel):
    """Make each use of the tensors wait for the kernel. False if one shares its data."""

    def alone(tensor):
        users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
        return type(tensor) is torch.Tensor and users <= 3  # it, its storage and the kernel's alias

    if not all(map(alone, tensors)):
        return False
    for tensor in tensors:
        tensor.kernel, tensor.__class__ = kernel, Unwritten
    return True


def device_side_assert():
    """As on a GPU, this returns, and whatever waits for the GPU from then on fails."""
    global _failed
    os.write(2, b"IndexKernel.cu:111: Assertion `index out of bounds` failed.\n")
    _failed = True


def check():
    if _failed:
        raise RuntimeError(ASSERT)


# These replace their namesakes in kubecollective_worker.backends.cuda.


def count():
    return len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))


def why_unavailable():
    return "" if count() else "No CUDA GPUs are available"


def current():
    return 0


def bind(index):
    if index not in _contexts:  # A CUDA context maps a file of this name. The tests look for it.
        with open(os.memfd_create("nvidia-uvm"), "r+b") as file:
            file.truncate(1)
            _contexts[index] = mmap.mmap(file.fileno(), 1)
    return torch.device("cpu", index)


def in_use(index):
    return index in _contexts


def synchronize(index):
    check()
    with _lock:
        kernels = list(_queued)
    for kernel in kernels:
        kernel.wait()


def release_memory():
    check()


def describe(index):
    return {"device": "rehearsal", "cuda": None, "nccl": "rehearsal"}


def capturing():
    return False


def reserved_memory():
    return len(_contexts) << 30


def read_later(tensor):
    raise AssertionError("the rehearsal has no tensor on a GPU")


def holds(tensor):
    return bool(_contexts) and tensor.dim() > 0 and tensor.is_floating_point()


def pin(memory, index):
    return True


def unpin(memory, index):
    pass


class SideCopy:
    """It copies as late as a stream may: when later kernels wait for it, or after a while."""

    def __init__(self, pairs):
        self._pairs, self._lock, self._done = pairs, threading.Lock(), threading.Event()

    def precede_later_kernels(self):
        with self._lock:
            for destination, source in () if self._done.is_set() else self._pairs:
                destination.copy_(source)
            self._done.set()

    def wait(self):
        self._done.wait(0.5)
        self.precede_later_kernels()
