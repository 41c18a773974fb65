"""Runs a RayCluster's pods as processes on this host, in place of KubeRay."""

from __future__ import annotations

import asyncio
import itertools
import shlex
import socket
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubecollective.api import CPU_GROUP, CollectiveGroup
from kubecollective.client.local_folder import GroupFolder
from kubecollective_operator.local import environment
from kubecollective_operator.local.container import HostContainer
from kubecollective_operator.manifests.raycluster import ray_cluster
from kubecollective_operator.model.observation import Json, ObservedCluster, ObservedPod
from kubecollective_operator.model.settings import Settings
from kubecollective_worker.host import network
from kubecollective_worker.pod import loopback_ray

_NO_IMAGES = Settings(namespace="", runtime_image="", worker_image="", gpu_worker_image="")
#: The pods share this host's network, so the kernel chooses every port that Ray would fix.
_RAY_OPTIONS = {
    "node-ip-address": environment.HOST,
    "node-manager-port": "0",
    "min-worker-port": "0",
    "max-worker-port": "0",
    "dashboard-agent-listen-port": "0",
}

_ENTRY = "kubecollective_worker/pod/entry.py"

_pod_numbers = itertools.count()


@dataclass(frozen=True)
class _HostPod:
    observed: ObservedPod
    #: Its head or worker group spec in the RayCluster.
    group: Json
    gpus: Sequence[str]
    containers: Sequence[HostContainer]


class HostCluster:
    def __init__(
        self, group: CollectiveGroup, folder: GroupFolder, secret: str, gpus: Sequence[str]
    ) -> None:
        manifest = ray_cluster(group, _NO_IMAGES, secret)
        manifest["metadata"]["uid"] = str(uuid.uuid4())
        self.observed = replace(ObservedCluster.parse(manifest), created=time.time())
        self._folder = folder
        self._reserved_ports = [network.bound_socket(environment.HOST) for _ in range(2)]
        self._ports = environment.Ports(
            *(reserved.getsockname()[1] for reserved in self._reserved_ports)
        )
        self._pods = [self._new_pod(None, manifest["spec"]["headGroupSpec"], ())]
        free = iter(gpus)
        entries = {entry["groupName"]: entry for entry in manifest["spec"]["workerGroupSpecs"]}
        for role in group.spec.workers:
            for _ in range(role.pod_count):
                own_gpus = list(itertools.islice(free, role.gpu_count))
                self._pods.append(self._new_pod(role.role, entries[role.role], own_gpus))
        for _ in range(group.spec.cpu_pods.replicas if group.spec.cpu_pods else 0):
            self._pods.append(self._new_pod("", entries[CPU_GROUP], ()))

    def observe_pods(self) -> tuple[ObservedPod, ...]:
        return tuple(
            replace(pod.observed, containers=tuple(each.observe() for each in pod.containers))
            for pod in self._pods
        )

    def sync(self) -> bool:
        """Start containers that should run, and record those that exited. True if any changed."""
        head, *workers = self._pods
        changes = [container.sync() for container in head.containers]
        containers = [container for pod in workers for container in pod.containers]
        if all(each.observe().running for each in containers) or self._head_listens():
            changes += [container.sync() for container in containers]
        return any(changes)

    async def replace(self, uid: str) -> None:
        for index, pod in enumerate(self._pods):
            if pod.observed.uid == uid:
                await _stop([pod])
                self._pods[index] = self._new_pod(pod.observed.role, pod.group, pod.gpus)

    async def stop(self) -> None:
        await _stop(self._pods)
        for reserved in self._reserved_ports:
            reserved.close()

    def _head_listens(self) -> bool:
        """Whether Ray's GCS is up. A worker that starts before it retries only slowly."""
        with socket.socket() as probe:
            return probe.connect_ex((environment.HOST, self._ports.gcs)) == 0

    def _new_pod(self, role: str | None, group: Json, gpus: Sequence[str]) -> _HostPod:
        number, kind = next(_pod_numbers), group.get("groupName", "head")
        pod = ObservedPod(
            name=f"{self.observed.name}-{kind}-{number}",
            uid=str(uuid.uuid4()),
            role=role,
            cluster_uid=self.observed.uid,
            created=time.time(),
            node=socket.gethostname(),
            ip=environment.HOST,
            port=self._ports.coordinator,
        )
        home = self._folder.path / str(number)
        runtime, token = self._folder.runtime, self._folder.token.read_text()
        settings = environment.HostPodSettings(pod.uid, home, runtime, self._ports, gpus, token)
        start = self._ray_start(group["rayStartParams"], home, is_head=role is None)
        containers = [
            HostContainer(
                container["name"],
                command=[sys.executable, str(runtime / _ENTRY), container["command"][-1]],
                variables=environment.variables(container, settings)
                | {"KUBERAY_GEN_RAY_START_CMD": start},
                log=self._folder.logs / f"{kind}.{pod.name}.{container['name']}",
            )
            for container in group["template"]["spec"]["containers"]
        ]
        environment.make_home(home)
        return _HostPod(pod, group, gpus, containers)

    def _ray_start(self, parameters: Mapping[str, str], home: Path, is_head: bool) -> str:
        port = self._ports.gcs
        head_options = (
            {"head": "true", "port": port} if is_head else {"address": f"{environment.HOST}:{port}"}
        )
        options = {
            **parameters,
            **_RAY_OPTIONS,
            **head_options,
            "temp-dir": home / "ray",
            "block": "true",
        }
        arguments = [
            f"--{name}" if value == "true" else f"--{name}={value}"
            for name, value in options.items()
        ]
        return shlex.join([sys.executable, loopback_ray.__file__, "start", *arguments])


async def _stop(pods: Sequence[_HostPod]) -> None:
    await asyncio.gather(*(container.stop() for pod in pods for container in pod.containers))
