"""A real coordinator on fake actors. The test plays the operator, and injects the faults."""

import asyncio
from dataclasses import replace

from kubecollective_worker.contracts.calls import Call
from kubecollective_worker.contracts.protocol import NO_RANK, DesiredPod, DesiredRole, Step
from kubecollective_worker.coordinator.coordinator import Coordinator
from kubecollective_worker.sequencing.sequencer import Sequencer
from tests.unit import builders
from tests.unit.coordinator.fake_actors import FakeRank, Fault
from tests.unit.coordinator.fake_runtime import FakeRuntime
from tests.unit.coordinator.virtual_time import now


def role(name="worker", backend="gloo", replicas=2, ranks_per_pod=2, **fields):
    pods = tuple(_pod(f"{name}-{index}", index, ranks_per_pod) for index in range(replicas))
    return DesiredRole(name, backend, replicas, ranks_per_pod, pods=pods, **fields)


def job(name="worker", **fields):
    return role(name, command=("python", "train.py"), **fields)


def pooled(make=role, name="worker", replicas=2, pods=None, **fields):
    """A role whose coordinator chooses the members. Each pod has a node of its own."""
    count = replicas + fields.get("spares", 0) if pods is None else pods
    given = tuple(_pooled_pod(f"{name}-{index}") for index in range(count))
    return replace(make(name, replicas=replicas, chooses_members=True, **fields), pods=given)


def _pooled_pod(name):
    return DesiredPod(name, f"uid-{name}", f"node-{name}", NO_RANK, (f"node-{name}",))


async def formed(*roles, **fields):
    """A group that has been ready for long enough to have its standbys."""
    group = ScriptedGroup(*roles, **fields)
    await group.until_all_ready()
    await asyncio.sleep(15)
    return group


def _pod(name, index, ranks_per_pod):
    return DesiredPod(name, f"uid-{name}", f"node-{index}", index * ranks_per_pod)


class _ObservedCoordinator(Coordinator):
    def __init__(self, runtime, on_event):
        super().__init__(runtime)
        self._on_event = on_event

    def send(self, event):
        super().send(event)
        self._on_event()


class ScriptedGroup:
    """Its methods are about the role "worker", unless they are given another's name."""

    def __init__(self, *roles, **fields):
        self.runtime = FakeRuntime()
        self.coordinator = _ObservedCoordinator(self.runtime, self._on_event)
        #: Every report so far.
        self.history = []
        #: What the ranks printed during calls.
        self.output = []
        self._sequencers = {}
        self.desired = builders.desired(*(roles or [role()]), **fields)
        self.configure()

    # What the operator does

    def configure(self, **fields):
        """Send a changed desired state, and start a container in each pod that is new."""
        self.desired = replace(self.desired, **fields)
        known = {container.node.pod_uid for container in self.runtime.containers}
        for pod in (pod for each in self.desired.roles for pod in each.pods):
            if pod.uid not in known:
                self.runtime.start_container(pod.uid)
        self.coordinator.configure(self.desired)

    def change_role(self, changed):
        roles = (changed if each.name == changed.name else each for each in self.desired.roles)
        self.configure(roles=tuple(roles))

    def replace_pod(self, index, name="worker"):
        spec = self.spec(name)
        pods = list(spec.pods)
        pods[index] = _pod(f"{name}-{next(self.runtime.numbers)}", index, spec.ranks_per_pod)
        self.change_role(replace(spec, pods=tuple(pods)))

    def add_pod(self, name="worker"):
        """Give one more pod to a role whose coordinator chooses, and return its uid."""
        pod = _pooled_pod(f"{name}-{next(self.runtime.numbers)}")
        self.change_role(replace(self.spec(name), pods=(*self.spec(name).pods, pod)))
        return pod.uid

    def remove_pod(self, uid, name="worker"):
        pods = tuple(pod for pod in self.spec(name).pods if pod.uid != uid)
        self.change_role(replace(self.spec(name), pods=pods))

    def resize(self, replicas, name="worker"):
        spec = self.spec(name)
        added = tuple(
            _pod(f"{name}-{next(self.runtime.numbers)}", index, spec.ranks_per_pod)
            for index in range(spec.replicas, replicas)
        )
        self.change_role(replace(spec, replicas=replicas, pods=spec.pods[:replicas] + added))

    # Faults. A `FakeContainer` and a `FakeProcess` have more.

    def inject(self, method, rank, effect, times=1, name="worker"):
        self.runtime.faults.append(Fault(method, name, rank, effect, times))

    def restart_container(self, index, name="worker"):
        container = self.container(index, name)
        container.crash()
        self.runtime.start_container(container.node.pod_uid)

    def hang(self, absent_rank, name="worker"):
        """Make all other ranks wait in a collective that one does not enter."""
        for process in self.ranks(name):
            if process.info.rank != absent_rank:
                process.stalled_since = now()

    # What a client does

    def call(self, payload=b"x", name="worker", **fields):
        if name not in self._sequencers:
            ranks = self.coordinator.callable_role(name)
            self._sequencers[name] = Sequencer(ranks, on_idle=ranks.calls_ended)
        return self._sequencers[name].submit(Call(payload, **fields), self)

    def started(self, epoch):
        pass

    def printed(self, rank, data):
        self.output.append((rank, data))

    # What there is to see

    @property
    def report(self):
        return self.coordinator.report

    def role(self, name="worker"):
        return next(each for each in self.report.roles if each.name == name)

    def spec(self, name="worker"):
        return next(each for each in self.desired.roles if each.name == name)

    def failure(self):
        """The last failure's reason and rank, and how many restarts have been counted."""
        failure = self.report.last_failure
        return failure and (failure.reason, failure.rank, self.report.charged)

    def steps(self, name="worker"):
        """Each epoch and step that the role has been at."""
        roles = (each for report in self.history for each in report.roles if each.name == name)
        return list(dict.fromkeys((each.epoch, each.step) for each in roles))

    def container(self, index, name="worker"):
        spec = self.spec(name)
        uids = self.role(name).members if spec.chooses_members else [p.uid for p in spec.pods]
        return self.container_of(uids[index])

    def container_of(self, uid):
        return [each for each in self.runtime.containers if each.node.pod_uid == uid][-1]

    def ranks(self, name="worker"):
        """The latest process of each rank in the role's epoch, in rank order."""
        epoch = self.role(name).epoch
        found = {p.info.rank: p for p in self.runtime.processes if p.info and p.info.epoch == epoch}
        return [found[rank] for rank in sorted(found)]

    def standbys(self, index, name="worker"):
        actors = self.container(index, name).live_actors
        return [actor for actor in actors if isinstance(actor, FakeRank) and not actor.info]

    def live_processes(self):
        return [process for process in self.runtime.processes if process.alive]

    def calls(self, method):
        return [call for call in self.runtime.calls if call.method == method]

    async def until(self, holds, seconds=120):
        """Wait for a condition, and return how long that took."""
        start = now()
        assert await self.runtime.until(holds, seconds), f"after {seconds} s: {self.report}"
        return now() - start

    async def until_step(self, step, name="worker", seconds=120):
        return await self.until(lambda: self.role(name).step is step, seconds)

    async def until_all_ready(self, seconds=120):
        def ready():
            return all(each.step is Step.READY for each in self.report.roles + self.report.links)

        return await self.until(ready, seconds)

    async def until_formed_again(self, name="worker", seconds=120):
        """Wait until the role is ready in a later epoch than its present one."""
        epoch = self.role(name).epoch
        return await self.until(
            lambda: self.role(name).step is Step.READY and self.role(name).epoch > epoch, seconds
        )

    def _on_event(self):
        if self.report.serial > len(self.history):
            self.history.append(self.report)
            self.runtime.notify()
