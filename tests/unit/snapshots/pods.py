"""Processes that each stand for a pod: a real store, and one rank on Gloo. No Ray is involved."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import secrets
import traceback
from dataclasses import replace

import cloudpickle

from kubecollective_worker.contracts.snapshots import SNAPSHOTS_VARIABLE, StoreSettings
from kubecollective_worker.coordinator import copies as placement
from kubecollective_worker.host import rundir

#: In each of the processes, its store.
store = None


def _forget_meshes():
    """DTensor's cache has the meshes in which this process had other ranks."""
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # torch 2.8
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


def _serve(connection, folder):
    from kubecollective_worker.snapshot_store.server import Store

    global store
    os.environ.update({rundir.VARIABLE: folder, SNAPSHOTS_VARIABLE: "1", "OMP_NUM_THREADS": "1"})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = Store("127.0.0.1")
    while True:
        work = pickle.loads(connection.recv_bytes())
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                result = (work(), None)
            except Exception as error:
                result = (None, f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
        gc.collect()
        connection.send_bytes(pickle.dumps((*result, said.getvalue())))


class Failed(Exception):
    pass


class Pods:
    def __init__(self, folder, count):
        context, self._folder = multiprocessing.get_context("spawn"), folder
        self._connections, self._processes, self.epoch = [], [], 0
        for index in range(count):
            here, there = context.Pipe()
            self._processes.append(
                context.Process(target=_serve, args=(there, f"{folder}/{index}"))
            )
            self._processes[-1].start()
            self._connections.append(here)
        self.addresses = self.on(range(count), lambda store: store.address)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def new_run(self):
        self._secret, self._restarted = secrets.token_hex(), False

    def on(self, pods, work):
        """Call `work` with each pod's store. `said` then has what they wrote to standard error."""

        def with_store():
            from tests.unit.snapshots import pods

            return work(pods.store)

        for pod in pods:
            self._connections[pod].send_bytes(cloudpickle.dumps(with_store))
        assert all(self._connections[pod].poll(120) for pod in pods), "a rank hangs"
        results = [pickle.loads(self._connections[pod].recv_bytes()) for pod in pods]
        self.said = "".join(said for *_, said in results)
        if errors := [error for _, error, _ in results if error]:
            raise Failed("\n".join(errors))
        return [result for result, *_ in results]

    def lose(self, *pods):
        self.on(pods, lambda store: store.memory.clear())

    def attempt(self, members, script, copies=2, nodes="abc", **changes):
        """Run `script(rank, store)` on these pods, in a new epoch, as after a restart."""
        self.epoch += 1
        size, file = len(members), f"file://{self._folder}/epoch-{self.epoch}"
        common = StoreSettings(
            self._secret,
            self.epoch,
            self.epoch,
            1 << 30,
            copies,
            size,
            size,
            restarted=self._restarted,
        )
        self._restarted = True
        placed = {pod: nodes[pod] for pod in members}
        targets, even = placement.place(placed, {}, copies), placement.evenly(placed, copies)
        outsiders = tuple(a for pod, a in enumerate(self.addresses) if pod not in members)
        for pod in range(len(self.addresses)):
            settings = replace(
                common,
                targets=tuple(self.addresses[each] for each in targets.get(pod, ())),
                even_targets=tuple(self.addresses[each] for each in even.get(pod, ())),
                outsiders=outsiders if pod == members[0] else (),
                **changes,
            )
            self.on([pod], lambda store, settings=settings: store.configure(settings))
        ranks = {self.addresses[pod]: rank for rank, pod in enumerate(members)}

        def as_rank(store):
            import torch.distributed as dist

            from kubecollective_worker.process_groups import origins

            _forget_meshes()
            dist.init_process_group("gloo", file, rank=ranks[store.address], world_size=size)
            try:
                with origins.in_call(file):
                    return script(dist.get_rank(), store)
            finally:
                dist.destroy_process_group()

        return self.on(members, as_rank)
