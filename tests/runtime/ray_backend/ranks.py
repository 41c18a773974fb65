"""A pool of rank processes for tests, forked from one that has already imported torch."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

from kubecollective_worker import ray_backend
from kubecollective_worker.ray_backend import group_state, transport_choice
from kubecollective_worker.ray_backend.rendezvous import LOCALITY_VARIABLE

_context = multiprocessing.get_context("forkserver")
# Not Ray, which reads its token and TLS from the environment as it is imported.
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "pytest", "kubecollective_worker.ray_backend.rendezvous"]
)


class Process:
    """A child process that runs the functions sent to it, one at a time."""

    def __init__(self, environment=()):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, dict(environment)))
        self.process.start()
        theirs.close()
        self.busy = False

    def start(self, function, *args):
        self.busy = True
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))

    def result(self, timeout=180):
        assert self._pipe.poll(timeout), f"no answer in {timeout} s"
        failure, value = cloudpickle.loads(self._pipe.recv_bytes())
        self.busy = False
        assert not failure, failure
        return value

    def call(self, function, *args):
        self.start(function, *args)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


class Ranks:
    """A pool of rank processes, reused between tests.

    A layout like "aab" gives each one's pod. With a capital, a rank asks to go through Ray.
    """

    def __init__(self, environment=()):
        self._environment = environment
        self._folder = tempfile.TemporaryDirectory()
        self._stores = itertools.count()
        self._processes = {}
        self.size = 0

    def __getitem__(self, rank):
        if rank not in self._processes or not self._processes[rank].process.is_alive():
            self._processes[rank] = Process(self._environment)
        return self._processes[rank]

    def form(self, layout, backend="ray", timeout=180):
        for process in self._processes.values():
            if process.busy:  # after a test that failed
                process.kill()
        self.size = len(layout)
        self.each(join, layout, self.new_store(), backend, timeout)

    def new_store(self):
        return f"{self._folder.name}/{next(self._stores)}"

    def each(self, function, *args, only=None):
        """Call `function(rank, *args)` on the ranks, and return the results in order."""
        ranks = range(self.size) if only is None else only
        for rank in ranks:
            self[rank].start(function, rank, *args)
        return [self[rank].result() for rank in ranks]

    def run(self, layout, function, *args, backend="ray"):
        self.form(layout, backend)
        return self.each(function, *args)

    def close(self):
        while self._processes:
            self._processes.popitem()[1].kill()


@contextlib.contextmanager
def ray_node(environment=()):
    """Run a Ray cluster of one node, and yield the environment in which a rank joins it."""

    def start():
        import ray

        context = ray.init(
            "local", num_cpus=0, include_dashboard=False, object_store_memory=100 << 20
        )
        return context.address_info["gcs_address"]

    def stop():
        import ray

        ray.shutdown()

    owner = Process(environment)
    try:
        yield {**dict(environment), "RAY_ADDRESS": owner.call(start)}
    finally:
        if not owner.busy:
            owner.call(stop)
        owner.kill()


def join(rank, layout, path, backend, timeout):
    leave(rank)
    os.environ[LOCALITY_VARIABLE] = layout[rank].lower()
    os.environ[transport_choice.VARIABLE] = "ray" if layout[rank].isupper() else ""
    ray_backend.register()
    dist.init_process_group(
        backend,
        store=dist.FileStore(path, len(layout)),
        rank=rank,
        world_size=len(layout),
        timeout=timedelta(seconds=timeout),
    )


def leave(rank):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.distributed_c10d._world.group_count = 0  # which a failed init leaves behind


def cut_into(size):
    """Make the default group's messages between pods this small, so that a test has many."""
    if channel := dist.group.WORLD._components.collectives.channel:
        assert size <= type(channel).best_bytes, "its buffers hold no more"
        channel.best_bytes = size


def error_of(function, *args, **kwargs):
    """The message that a call raises, or None."""
    try:
        function(*args, **kwargs)
    except (RuntimeError, ValueError, TypeError) as error:
        return str(error)
    return None


def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.005)


def _serve(pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    group_state.LATE_NOTICE_SECONDS = 30  # Tests expect the notice's words, on a busy machine too.
    if not hasattr(dist, "all_gather_single"):  # An old torch has only their former names.
        dist.all_gather_single = dist.all_gather_into_tensor
        dist.reduce_scatter_single = dist.reduce_scatter_tensor
    while True:
        try:
            function, args = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            answer = (None, function(*args))
        except Exception:
            answer = (traceback.format_exc(), None)
        pipe.send_bytes(cloudpickle.dumps(answer))
