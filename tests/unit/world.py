"""One group in a simulated cluster, run by the real plan and the real state machine.

Nothing here decides anything: it fakes the API server, KubeRay and the ranks. Every plan that is
made in a `World` is checked against the status invariants, and planning again from its status must
give the same status.
"""

import itertools
from dataclasses import replace

from kubecollective.api import CPU_GROUP, WAKE_ANNOTATION, GroupStatus
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    ConnectionState,
    Observation,
    ObservedCluster,
    ObservedNode,
    ObservedPod,
    ObservedPolicy,
    live_head,
)
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.plan import actions, plan
from kubecollective_operator.plan.events import events_for
from kubecollective_worker.contracts.protocol import (
    LinkReport,
    Report,
    RoleReport,
    SpareReport,
    Step,
    VerificationReport,
    placement_digest,
)
from kubecollective_worker.coordinator import membership, state_machine
from tests import status_invariants
from tests.unit import builders

MEASURED = VerificationReport(
    first_collective_seconds=0.25, latency_seconds=0.001, bus_bandwidth=10**9
)


class FakeCoordinator:
    """The real state machine, with ranks that finish each step at once except `world.stuck_at`."""

    def __init__(self, world, instance):
        self.world, self.instance = world, instance
        self.state = state_machine.State()
        self.abandoned, self.idle, self.recoveries, self.runs = (), False, (), ()
        #: The uids of pods whose agents do not answer.
        self.silent = set()
        #: The uids of pods that their kubelet is stopping, without a deletion.
        self.draining = set()
        self.wrong_world = ""
        #: What it reports of the first role's training, and its earlier failures.
        self.attempts, self.progress, self.failures = (), None, ()
        #: By epoch, whether the operator could save an attempt's log.
        self.logs = {}
        #: Each role's pods when it last had all of them.
        self._members = {}
        #: What it has chosen, for each role in which it does.
        self.chosen = {}
        self.avoided_nodes, self.retired = (), set()
        self.packages = None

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
        self._sync_membership()

    def _sync_membership(self):
        alive = {pod.uid for pod in self.world.pods if not pod.terminating}
        alive -= self.silent | self.draining
        for desired_role in self.state.desired.roles if self.state.desired else ():
            name, pods = desired_role.name, self._choose(desired_role, alive)
            planned = all(pod.uid in alive for pod in self._members.get(name, ()))
            if pods:
                self._members[name] = pods
            digest = placement_digest(pods) if pods else ""
            planned = planned and desired_role.chooses_members
            self.send(state_machine.MembershipChanged(name, digest, planned))
        return alive

    def _choose(self, role, alive):
        """The role's members, if it has all that it needs."""
        if not role.chooses_members:
            places = {pod.first_rank // role.ranks_per_pod: pod.uid for pod in role.pods}
            uids = tuple(places.get(index, "") for index in range(role.replicas))
            self.chosen[role.name] = membership.Membership(uids)
            return role.pods if alive.issuperset(uids) else ()
        desired = self.state.desired
        pods = [
            membership.Pod(
                p.uid,
                p.location,
                p.uid in alive and p.node not in desired.avoided_nodes,
                ready_since=0,
            )
            for p in role.pods
        ]
        least = role.min_replicas or role.replicas
        sizes = membership.Sizes(least, role.replicas, role.replica_step, desired.shrink_after)
        last = self.chosen.get(role.name, membership.Membership())
        chosen = self.chosen[role.name] = membership.choose(last, pods, sizes, self.world.now)
        by_uid = {pod.uid: pod for pod in role.pods}
        return tuple(
            replace(by_uid[uid], first_rank=index * role.ranks_per_pod)
            for index, uid in enumerate(chosen.pods if chosen.complete else ())
        )

    def _members_and_spares(self, role):
        if not role.chooses_members:
            return {}
        members = self.chosen[role.name].pods
        others = (pod.uid for pod in role.pods if pod.uid not in members)
        spares = (
            SpareReport(
                uid, uid not in self.silent, uid not in self.silent, "", uid in self.retired
            )
            for uid in others
        )
        return {"members": members, "spares": tuple(spares)}

    def advance(self):
        """Move each role and link one step further."""
        alive = self._sync_membership()
        for desired_role in self.state.desired.roles if self.state.desired else ():
            role = self.state.roles[desired_role.name]
            if role.step is Step.DIAGNOSING:
                self.report_failure(
                    desired_role.name, self._lost_pod(desired_role, alive), counted=False
                )
            elif role.step not in (Step.READY, self.world.stuck_at):
                self.send(
                    state_machine.Done(
                        desired_role.name, role.epoch, role.step, "10.0.0.2:5", MEASURED
                    )
                )
        for name, link in self.state.links.items():
            if link.step is Step.RENDEZVOUS and (error := self.world.link_error):
                self.send(state_machine.LinkBroken(name, link.epoch, error))
            elif link.step is Step.RENDEZVOUS:
                self.send(state_machine.LinkFormed(name, link.epoch, "10.0.0.2:6"))

    def go_idle(self):
        self.idle = True
        self.configure(replace(self.state.desired, stop=True))

    def report_failure(self, role, failure, counted=True):
        epoch = self.state.roles[role].epoch
        self.send(state_machine.EpochBroken(role, epoch))
        self.send(
            state_machine.Diagnosed(role, epoch, replace(failure, time=self.world.now), counted)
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
                answering=self._answering(state_machine.desired_role(state, name)),
                wrong_world=self.wrong_world,
                **self._members_and_spares(state_machine.desired_role(state, name)),
            )
            for name, role in state.roles.items()
        )
        if roles:
            roles = (replace(roles[0], attempts=self.attempts, progress=self.progress), *roles[1:])
        applied = state.desired.digest if state.desired else ""
        links = tuple(
            LinkReport(name, link.step, link.epoch, link.master, link.error, link.transport)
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
            runs=self.runs,
            recoveries=self.recoveries,
            failures=self.failures,
            avoided_nodes=self.avoided_nodes,
            packages=self.packages,
        )

    def _answering(self, role):
        heard = {pod.uid for pod in role.pods} - self.silent
        return "".join(str(int(uid in heard)) for uid in self.chosen[role.name].pods)

    def _lost_pod(self, desired_role, alive):
        members = self._members.get(desired_role.name, ())
        name = next((pod.name for pod in members if pod.uid not in alive), "")
        return builders.failure("PodDeleted", message="Its pod was told to stop.", pod=name)


class World:
    def __init__(self, *roles, **fields):
        self.now = builders.START
        self.group = builders.group(*roles, **fields)
        self.cluster, self.pods, self.coordinator = None, [], None
        self.has_disruption_budget = False
        #: Fields of the observation that a test sets itself, such as `nodes` or `connection`.
        self.overrides = {}
        #: Faults to simulate: pods are not created, pods do not stop, a step hangs, or a link
        #: fails.
        self.kuberay_works = self.pods_stop = True
        self.stuck_at, self.link_error = None, ""
        #: If set, each new RayCluster waits in this queue until `admit`.
        self.queue = ""
        #: New pods go to these in turn.
        self.nodes = ["node0", "node1"]
        #: The history: every epoch that was started, and every status, Event and action.
        self.epochs, self.statuses, self.events, self.actions = [], [], [], []
        self._serial = itertools.count(1)

    @classmethod
    def ready(cls, *roles, **fields):
        """Return a group that has just become Ready, with its history of Events and actions
        cleared."""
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

    def is_true(self, kind):
        return self.status.condition(kind) and self.status.condition(kind).status == "True"

    def reason(self, kind="Ready"):
        return self.status.condition(kind).reason

    def message(self, kind="Ready"):
        return self.status.condition(kind).message

    def actions_of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    # What users and faults do.

    def edit(self, *roles, **fields):
        self._change_metadata(generation=self.group.metadata.generation + 1)
        self.group = self.group.model_copy(update={"spec": builders.spec(*roles, **fields)})

    def delete(self):
        self._change_metadata(deletion_timestamp=timestamp(self.now))

    def lose_contact(self):
        self.overrides["connection"] = ConnectionState(error="it timed out", error_since=self.now)

    def lose_nodes(self, *nodes):
        """The nodes stop reporting, and the coordinator stops hearing from their pods."""
        self.overrides["nodes"] = dict.fromkeys(nodes, ObservedNode(ready=False))
        self.coordinator.silent |= {pod.uid for pod in self.pods if pod.node in nodes}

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

    def fail_rank(self, role="worker", counted=True, **fields):
        self.now += 2
        self.coordinator.report_failure(role, builders.failure(role=role, **fields), counted)

    def finish_job(self, role="worker"):
        epoch = self.coordinator.state.roles[role].epoch
        self.coordinator.send(state_machine.Done(role, epoch, Step.READY))

    def restart_coordinator(self):
        self.coordinator = FakeCoordinator(self, f"instance{next(self._serial)}")

    # What the operator does.

    def observe(self):
        connection = ConnectionState()
        if self.head:
            connection = ConnectionState(
                self.coordinator.report(), logs=dict(self.coordinator.logs)
            )
        fields = {
            "secret": builders.SECRET,
            "connection": connection,
            "has_disruption_budget": self.has_disruption_budget,
            "network_policy": ObservedPolicy("secret-uid"),
        }
        return Observation(
            self.now,
            self.group,
            cluster=self.cluster,
            pods=tuple(self.pods),
            **fields | self.overrides,
        )

    def reconcile(self, apply_actions=True):
        """Plan, store the status and apply the actions.

        Without `apply_actions`, the operator crashes after it has written the status.
        """
        observed, before = self.observe(), self.status
        planned = plan(observed)
        stored = GroupStatus.model_validate(planned.status.to_dict())
        assert stored == planned.status, "the status does not survive being stored"
        status_invariants.check(stored, before)
        self.group = self.group.model_copy(update={"status": stored})
        assert plan(replace(observed, group=self.group)).status == stored, "the plan is not stable"
        if stored != before:
            self.statuses.append(stored)
            self.events += events_for(before, stored, observed.connection.report)
        for action in planned.actions if apply_actions else ():
            self.actions.append(action)
            self._apply(action)
        return planned

    def _apply(self, action):
        match action:
            case actions.RemoveFinalizer():
                self._change_metadata(finalizers=[])
            case actions.CreateCluster() if not self.overrides.get("creation_error"):
                metadata = self.group.metadata
                self.cluster = ObservedCluster(
                    name=names.cluster_name(metadata.name),
                    uid=f"cluster-{next(self._serial)}",
                    owner_uid=metadata.uid,
                    spec_hash=names.spec_hash(self.group.spec),
                    secret=self.observe().secret,
                    created=self.now,
                    replicas=self._sizes(),
                    queue=self.queue,
                    suspended=bool(self.queue),
                )
            case actions.ResizeRole(cluster, role, replicas, remove):
                sizes = {**self.cluster.replicas, role: replicas}
                self.cluster = replace(cluster, replicas=sizes)
                for pod in (pod for pod in self.pods if pod.name in remove):
                    self.change_pod(pod, terminating=True)
            case actions.ApplyScale():
                self._change_metadata(generation=self.group.metadata.generation + 1)
                self.group = self.group.model_copy(update={"spec": self.group.spec.scaled()})
            case actions.AvoidNodes(_, nodes):
                self.cluster = replace(self.cluster, avoided_nodes=nodes)
            case actions.DeletePod(pod):
                self.change_pod(pod, terminating=True)
            case actions.DeleteCluster():
                self.cluster, self.has_disruption_budget = None, False
            case actions.RemovePod(pod):
                self.remove_pod(pod)
            case actions.SetDisruptionBudget(present=present):
                self.has_disruption_budget = present
            case actions.SendDesiredState(desired):
                self.coordinator.configure(desired)

    # What Kubernetes, KubeRay and the ranks do.

    def add_pod(self, role, **fields):
        """Add a running pod to a role, or the head pod if `role` is None."""
        number = next(self._serial)
        nodes = [node for node in self.nodes if node not in self.cluster.avoided_nodes]
        fields = {
            "node": nodes[number % len(nodes)],
            "ip": "10.0.0.1",
            "created": self.now,
        } | fields
        name = f"{self.cluster.name}-{role or 'head'}-{number:05}"
        self.pods.append(ObservedPod(name, f"uid-{number}", role, self.cluster.uid, **fields))
        if role is None:
            self.restart_coordinator()

    def tick(self):
        """Let Kubernetes, KubeRay and the ranks each take one step."""
        running = self.cluster and not self.cluster.suspended
        for pod in list(self.pods):
            if pod.terminating and self.pods_stop:
                self.remove_pod(pod)
            elif not running or pod.cluster_uid != self.cluster.uid:
                self.change_pod(pod, terminating=True)
        if running and self.kuberay_works:
            for name, replicas in [(None, 1), *self.cluster.replicas.items()]:
                role = "" if name == CPU_GROUP else name
                for _ in range(replicas - sum(pod.role == role for pod in self.pods)):
                    self.add_pod(role)
        if self.head:
            self.coordinator.advance()

    def settle(self):
        """Reconcile and tick until nothing changes. No time passes."""
        for _ in range(50):
            before = self._snapshot()
            self.reconcile()
            self.tick()
            if self._snapshot() == before:
                return self
        raise AssertionError("the group never settles")

    def wait(self, seconds):
        """Move the clock forward, and settle."""
        self.now += seconds
        return self.settle()

    def _sizes(self):
        cpu_pods = {CPU_GROUP: cpu.replicas} if (cpu := self.group.spec.cpu_pods) else {}
        return {role.role: role.pod_count for role in self.group.spec.workers} | cpu_pods

    def _snapshot(self):
        state = self.coordinator and self.coordinator.state
        return self.group, self.cluster, list(self.pods), state, self.has_disruption_budget

    def _change_metadata(self, **fields):
        metadata = self.group.metadata.model_copy(update=fields)
        self.group = self.group.model_copy(update={"metadata": metadata})
