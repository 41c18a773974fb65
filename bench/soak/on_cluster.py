"""A group on the local cluster: how to see its status and Events, and to strike it from outside."""

import json
import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import kubecollective as kc
from bench.soak import faults, processes, target, workload
from bench.soak.shared_folder import SharedFolder
from bench.soak.target import Json, Limits
from hack.cluster import LocalCluster, chart
from hack.groups import WATCH, AppliedGroup, applied, on_each_node
from kubecollective.api import KIND, GroupStatus, PodStatus

_MOUNT = "/soak"
_IN_OPERATORS_NAMESPACE = f"--namespace={chart.NAMESPACE}"


@contextmanager
def started(
    cluster: LocalCluster, group: str, shared: SharedFolder, limits: Limits, **role: object
) -> Iterator["ClusterGroup"]:
    """Apply a group with a pod on each node, and with its head beside the operator."""
    pod = {
        "volumes": [{"name": "soak", "hostPath": {"path": str(shared.path), "type": "Directory"}}],
        "containers": [{"name": "worker", "volumeMounts": [{"name": "soak", "mountPath": _MOUNT}]}],
    }
    env = [{"name": name, "value": _MOUNT} for name in (workload.FOLDER_VARIABLE, "PYTHONPATH")]
    spec = target.spec(group, limits, env=env, template={"spec": pod}, **role)
    if "spares" not in role:  # A spare would have no node.
        spec["workers"] = [on_each_node(each) for each in spec["workers"]]
    spec["head"] = {"nodeSelector": cluster.system_node_selector}
    with (
        cluster.namespace("soak") as namespace,
        applied(cluster, namespace, group, spec) as running,
        closing(ClusterGroup(cluster, running, limits)) as found,
    ):
        yield found


class ClusterGroup:
    def __init__(self, cluster: LocalCluster, group: AppliedGroup, limits: Limits) -> None:
        self._cluster, self._group, self._limits = cluster, group, limits
        self._events: list[Json] = []
        path = f"/api/v1/namespaces/{group.namespace}/events"
        self._watch = subprocess.Popen(
            ["kubectl", "get", "--raw", f"{path}?{WATCH}&fieldSelector=involvedObject.kind={KIND}"],
            env={**os.environ, **cluster.environment},
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._record_events, daemon=True).start()

    def close(self) -> None:
        self._watch.kill()
        self._watch.wait()

    def connect(self) -> kc.Group:
        name, namespace = self._group.name, self._group.namespace
        return kc.connect(name, namespace, timeout=self._limits.step, output=None)

    def statuses(self) -> Sequence[GroupStatus]:
        return [seen.group.status for seen in self._group.history]

    def events(self) -> Sequence[Json]:
        return list(self._events)

    def strike(self, action: str, pod: PodStatus) -> PodStatus | None:
        match action:
            case faults.KILL_AGENT:
                self._kill(processes.AGENT, pod.name, "worker")
                return pod
            case faults.KILL_COORDINATOR:
                # The head's containers share their processes, and this one outlives the kill.
                self._kill(processes.COORDINATOR, self._head, "ray-head")
            case faults.KILL_OPERATOR:
                self._kill_operator()
            case faults.DELETE_POD:
                self._group.kubectl("delete", "pod", pod.name, "--wait=false")
                return pod
            case faults.DELETE_HEAD:
                self._group.kubectl("delete", "pod", self._head, "--wait=false")
            case faults.REBOOT_NODE | faults.LOSE_NODE:
                return self._cut_power(until_pod_is_given_up=action == faults.LOSE_NODE)
            case _:
                raise ValueError(f"There is no action {action!r}.")
        return None

    def restart_delay(self) -> float:
        """The kubelet waits 10 s before a container's second restart, and twice that each time."""
        statuses = (pod["status"].get("containerStatuses", ()) for pod in self._group.pods())
        restarts = max((one["restartCount"] for of_pod in statuses for one in of_pod), default=0)
        return min(5.0 * 2 ** int(restarts), 300.0) if restarts else 0.0

    def kibibytes(self) -> int:
        found = [self._find(processes.AGENT, pod.name, "worker") for pod in self._pods]
        found.append(self._find(processes.COORDINATOR, self._head, "ray-head"))
        return sum(kibibytes for _, _, kibibytes in found)

    def save_logs(self, folder: Path) -> None:
        def save(name: str, *arguments: str) -> None:
            (folder / name).write_text(self._group.kubectl(*arguments, check=False))

        save("objects.yaml", "get", "pods,rayclusters,nodes", "-o=yaml")
        operator = f"deployment/{chart.RELEASE}"
        save("operator.log", "logs", _IN_OPERATORS_NAMESPACE, operator, "--tail=1000")
        for pod in self._group.pods():
            for container in pod["status"].get("containerStatuses", ()):
                name, inner = pod["metadata"]["name"], container["name"]
                logs = ("logs", name, "-c", inner, "--tail=1000", "--timestamps")
                save(f"{name}.{inner}.log", *logs)
                if container["restartCount"]:
                    save(f"{name}.{inner}.previous.log", *logs, "--previous")

    @property
    def _last_ready(self) -> GroupStatus:
        return next(status for status in reversed(self.statuses()) if status.phase == "Ready")

    @property
    def _pods(self) -> list[PodStatus]:
        return self._last_ready.workers[0].pods

    @property
    def _head(self) -> str:
        coordinator = self._last_ready.coordinator
        assert coordinator
        return coordinator.pod

    def _find(self, pattern: str, pod: str, container: str) -> processes.Process:
        listed = self._group.exec(pod, "python3", "-ISc", processes.LIST, container=container)
        return processes.the_one(pattern, json.loads(listed))

    def _kill(self, pattern: str, pod: str, container: str) -> None:
        pid, _, _ = self._find(pattern, pod, container)
        self._group.exec(pod, "bash", "-c", f"kill -KILL {pid:d}", container=container)

    def _kill_operator(self) -> None:
        """Kill every replica, and return once a new one has acted on the group."""
        node = self._cluster.nodes[0]
        listed = self._cluster.on_node(node, "python3", "-ISc", processes.LIST)
        pids = [
            f"{pid:d}" for pid, _, _ in processes.matching(processes.OPERATOR, json.loads(listed))
        ]
        if not pids:
            raise RuntimeError(f"No operator runs on {node}.")
        self._cluster.on_node(node, "sh", "-c", f"kill -KILL {' '.join(pids)}")
        # A new pod starts without the kubelet's back-off. It still has to wait for the Lease.
        self._cluster.kubectl("delete", "pods", "--all", _IN_OPERATORS_NAMESPACE)
        budget = self._group.history[-1].group.spec.recovery.max_restarts
        self._group.patch({"recovery": {"maxRestarts": budget + 1}})
        self._group.wait(lambda _: True, "the next operator", self._limits.step)

    def _cut_power(self, until_pod_is_given_up: bool) -> PodStatus:
        """Cut the power of the node without the head, until the group has noticed or done more."""
        pod = next(pod for pod in self._pods if pod.node != self._cluster.nodes[0])

        def is_time(status: GroupStatus) -> bool:
            if until_pod_is_given_up:
                return all(kept.name != pod.name for role in status.workers for kept in role.pods)
            return status.phase != "Ready"

        self._cluster.power_off(pod.node)
        try:
            self._group.wait(is_time, f"the loss of {pod.node} to show", self._limits.step)
        finally:
            self._cluster.power_on(pod.node)
        return pod

    def _record_events(self) -> None:
        assert self._watch.stdout
        with self._watch.stdout as lines:
            for change in map(json.loads, lines):
                if change["type"] in ("ADDED", "MODIFIED"):
                    self._events.append(change["object"])
