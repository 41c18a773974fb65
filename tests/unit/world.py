"""One group in a simulated cluster, run by the real plan and the real state machine.

Nothing here decides anything: it stands in for the API server, KubeRay and the ranks. Every plan
that is made in a `World` is held to the status contract, and must be a fixed point.
"""

import itertools
from dataclasses import replace

from kubecollective.api import WAKE_ANNOTATION, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    Contact,
    Observation,
    ObservedCluster,
    ObservedPod,
    live_head,
)
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import actions, plan
from kubecollective_operator.plan.announcements import announcements
from kubecollective_worker.contracts.protocol import (
    LinkReport,
    Report,
    RoleReport,
    Step,
    VerificationReport,
    placement_digest,
)
from kubecollective_worker.coordinator import state_machine
from tests import status_invariants
from tests.unit import builders

MEASURED = VerificationReport(
    first_collective_seconds=0.25, latency_seconds=0.001, bus_bandwidth=10**9
)


class Coordinator:
    """The state machine, with ranks that do each step at once, unless it is `stuck_at`."""

    def __init__(self, world, instance):
        self.world, self.instance = world, instance
        self.state = state_machine.State()
        self.abandoned, self.idle = (), False

    def send(self, event):
        before = self.state.epoch
        self.state = state_machine.advance(self.state, event, self.world.now)
        formations = (*self.state.roles.values(), *self.state.links.values())
        self.world.epochs += sorted(each.epoch for each in formations if each.epoch > before)

    def configure(self, desired):
        assert desired.instance == self.instance
        if (before := self.state.desired) and (before.stop or desired.stop):
            desired = replace(before, stop=True, digest=desired.digest)
        self.send(state_machine.Configured(desired))
        self._look_at_pods()

    def _look_at_pods(self):
        alive = {pod.uid for pod in self.world.pods if not pod.leaving}
        for wanted in self.state.desired.roles if self.state.desired else ():
            joined = sum(pod.uid in alive for pod in wanted.pods) == wanted.replicas
            membership = placement_digest(wanted.pods) if joined else ""
            self.send(state_machine.MembershipChanged(wanted.name, membership))
        return alive

    def work(self):
        """Take each role and link one step further."""
        alive = self._look_at_pods()
        for wanted in self.state.desired.roles if self.state.desired else ():
            role = self.state.roles[wanted.name]
            if role.step is Step.DIAGNOSING:
                self.blame(wanted.name, self._lost_pod(wanted, alive), charge=False)
            elif role.step not in (Step.READY, self.world.stuck_at):
                self.send(
                    state_machine.Done(wanted.name, role.epoch, role.step, "10.0.0.2:5", MEASURED)
                )
        for name, link in self.state.links.items():
            if link.step is Step.RENDEZVOUS and (trouble := self.world.link_trouble):
                self.send(state_machine.LinkBroken(name, link.epoch, trouble))
            elif link.step is Step.RENDEZVOUS:
                self.send(state_machine.LinkFormed(name, link.epoch, "10.0.0.2:6"))

    def go_idle(self):
        self.idle = True
        self.configure(replace(self.state.desired, stop=True))

    def blame(self, role, failure, charge=True):
        epoch = self.state.roles[role].epoch
        self.send(state_machine.EpochBroken(role, epoch))
        self.send(
            state_machine.Diagnosed(role, epoch, replace(failure, time=self.world.now), charge)
        )

    def report(self):
        state = self.state
        roles = tuple(
            RoleReport(
                name=name,
                step=role.step,
                epoch=role.epoch,
                joined=bool(role.membership),
                placement=placement_digest(state_machine.desired_role(state, name).pods),
                master_address=role.master,
                verification=role.verification,
                trouble=role.failure,
                abandoned=self.abandoned,
            )
            for name, role in state.roles.items()
        )
        applied = state.desired.digest if state.desired else ""
        links = tuple(
            LinkReport(name, link.step, link.epoch, link.master, link.error)
            for name, link in state.links.items()
        )
        return Report(
            instance=self.instance,
            applied=applied,
            epoch=state.epoch,
            charged=state.counted_restarts,
            last_failure=state.last_failure,
            roles=roles,
            links=links,
            idle=self.idle,
        )

    @staticmethod
    def _lost_pod(wanted, alive):
        name = next((pod.name for pod in wanted.pods if pod.uid not in alive), "")
        return builders.failure("PodDeleted", message="Its pod was told to stop.", pod=name)


class World:
    def __init__(self, *roles, **fields):
        self.now = builders.START
        self.group = builders.group(*roles, **fields)
        self.cluster, self.pods, self.coordinator = None, [], None
        self.has_budget = False
        #: Fields of the observation that a test sets itself, such as `nodes` or `contact`.
        self.seen = {}
        #: What does not work: the making of pods, their stopping, or one step of the ranks.
        self.kuberay_works = self.pods_stop = True
        self.stuck_at, self.link_trouble = None, ""
        #: The queue that holds each new cluster back until `admit`.
        self.queue = ""
        #: All that has happened: each epoch that was begun, status, Event and action.
        self.epochs, self.statuses, self.events, self.actions = [], [], [], []
        self._serial = itertools.count(1)

    @classmethod
    def ready(cls, *roles, **fields):
        """A group that has just turned Ready, with its history of Events and actions cleared."""
        world = cls(*roles, **fields).settle()
        assert world.status.phase == "Ready"
        world.statuses, world.events, world.actions = [], [], []
        return world

    @property
    def status(self):
        return self.group.status

    @property
    def head(self):
        return live_head(tuple(self.pods))

    @property
    def workers(self):
        return [pod for pod in self.pods if pod.role]

    @property
    def gone(self):
        return not self.group.metadata.finalizers

    def holds(self, kind):
        return self.status.condition(kind) and self.status.condition(kind).status == "True"

    def reason(self, kind="Ready"):
        return self.status.condition(kind).reason

    def message(self, kind="Ready"):
        return self.status.condition(kind).message

    def did(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    # What users and faults do.

    def edit(self, *roles, **fields):
        self._change_metadata(generation=self.group.metadata.generation + 1)
        self.group = self.group.model_copy(update={"spec": builders.spec(*roles, **fields)})

    def delete(self):
        self._change_metadata(deletion_timestamp=timestamp(self.now))

    def wake(self):
        since = self.status.condition("Suspended").last_transition_time
        self._change_metadata(annotations={WAKE_ANNOTATION: since})

    def admit(self, admitted=True):
        self.cluster = replace(self.cluster, suspended=not admitted)

    def change_pod(self, pod, **fields):
        self.pods[self.pods.index(pod)] = replace(pod, **fields)

    def remove_pod(self, pod):
        self.pods = [other for other in self.pods if other.uid != pod.uid]
        if pod.role is None:
            self.coordinator = None

    def fail_rank(self, role="worker", charge=True, **fields):
        self.now += 2
        self.coordinator.blame(role, builders.failure(role=role, **fields), charge)

    def finish_job(self, role="worker"):
        epoch = self.coordinator.state.roles[role].epoch
        self.coordinator.send(state_machine.Done(role, epoch, Step.READY))

    def restart_coordinator(self):
        self.coordinator = Coordinator(self, f"instance{next(self._serial)}")

    # What the operator does.

    def observe(self):
        contact = Contact(self.coordinator.report()) if self.head else Contact()
        fields = {"secret": builders.SECRET, "contact": contact, "has_budget": self.has_budget}
        return Observation(
            self.now, self.group, cluster=self.cluster, pods=tuple(self.pods), **fields | self.seen
        )

    def reconcile(self, acts=True):
        """Plan, store the status and act. Without `acts` the operator dies after the write."""
        seen, before = self.observe(), self.status
        planned = plan(seen)
        stored = GroupStatus.model_validate(planned.status.to_dict())
        assert stored == planned.status, "the status does not survive being stored"
        status_invariants.check(stored, before)
        self.group = self.group.model_copy(update={"status": stored})
        assert plan(replace(seen, group=self.group)).status == stored, "the plan is no fixed point"
        if stored != before:
            self.statuses.append(stored)
            self.events += announcements(before, stored)
        for action in planned.actions if acts else ():
            self.actions.append(action)
            self._act(action)
        return planned

    def _act(self, action):
        match action:
            case actions.RemoveFinalizer():
                self._change_metadata(finalizers=[])
            case actions.CreateCluster() if not self.seen.get("refusal"):
                metadata = self.group.metadata
                self.cluster = ObservedCluster(
                    name=names.cluster_name(metadata.name),
                    uid=f"cluster-{next(self._serial)}",
                    owner_uid=metadata.uid,
                    spec_hash=names.spec_hash(self.group.spec),
                    secret=self.observe().secret,
                    created=self.now,
                    replicas={role.role: role.replicas for role in self.group.spec.workers},
                    queue=self.queue,
                    suspended=bool(self.queue),
                )
            case actions.Resize(cluster, role, replicas, remove):
                sizes = {**self.cluster.replicas, role: replicas}
                self.cluster = replace(cluster, replicas=sizes)
                for pod in (pod for pod in self.workers if pod.name in remove):
                    self.change_pod(pod, leaving=True)
            case actions.DeleteCluster():
                self.cluster, self.has_budget = None, False
            case actions.RemovePod(pod):
                self.remove_pod(pod)
            case actions.Shield(wanted=wanted):
                self.has_budget = wanted
            case actions.Instruct(desired):
                self.coordinator.configure(desired)

    # What Kubernetes, KubeRay and the ranks do.

    def add_pod(self, role, **fields):
        """A running pod of a role, or with None the head."""
        number = next(self._serial)
        fields = {"node": f"node{number % 2}", "ip": "10.0.0.1", "created": self.now} | fields
        name = f"{self.cluster.name}-{role or 'head'}-{number:05}"
        self.pods.append(ObservedPod(name, f"uid-{number}", role, self.cluster.uid, **fields))
        if role is None:
            self.restart_coordinator()

    def tick(self):
        running = self.cluster and not self.cluster.suspended
        for pod in list(self.pods):
            if pod.leaving and self.pods_stop:
                self.remove_pod(pod)
            elif not running or pod.cluster_uid != self.cluster.uid:
                self.change_pod(pod, leaving=True)
        if running and self.kuberay_works:
            for role, replicas in [(None, 1), *self.cluster.replicas.items()]:
                for _ in range(replicas - sum(pod.role == role for pod in self.pods)):
                    self.add_pod(role)
        if self.head:
            self.coordinator.work()

    def settle(self):
        """Let everything take its turn until nothing changes. No time passes."""
        for _ in range(50):
            before = self._snapshot()
            self.reconcile()
            self.tick()
            if self._snapshot() == before:
                return self
        raise AssertionError("the group never settles")

    def wait(self, seconds):
        self.now += seconds
        return self.settle()

    def _snapshot(self):
        state = self.coordinator and self.coordinator.state
        return self.group, self.cluster, list(self.pods), state, self.has_budget

    def _change_metadata(self, **fields):
        metadata = self.group.metadata.model_copy(update=fields)
        self.group = self.group.model_copy(update={"metadata": metadata})
