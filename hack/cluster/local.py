"""A real Kubernetes on this host, without Docker, and the faults that tests can inject into it."""

import os
import shutil
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hack import paths, tools
from hack.cluster import cgroups, config, network, sandbox
from hack.cluster.client import Cluster
from hack.cluster.images import LOCAL_IMAGES, PAUSE_IMAGE, archive
from hack.cluster.layout import HUB, MAX_NODES, Node, StateFolder
from hack.cluster.machine import Machine
from hack.cluster.node import IMPORT_IMAGES
from hack.errors import SetupError
from hack.once import digest
from hack.waiting import wait_for

Archives = Mapping[str, bytes | Path]

_UNHEALTHY = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


@dataclass(frozen=True)
class LocalCluster(Cluster):
    state: StateFolder

    pulls_images: ClassVar[bool] = False

    @classmethod
    def at(cls, folder: Path) -> "LocalCluster":
        state = StateFolder(folder)
        return cls(state.kubeconfig, LOCAL_IMAGES, state)

    @property
    def nodes(self) -> list[str]:
        return [node.name for node in self.state.nodes]

    @property
    def system_node_selector(self) -> dict[str, str]:
        """The first node, so that a test can cut off any other and still have an operator."""
        return {"kubernetes.io/hostname": Node(1).name}

    @property
    def is_up(self) -> bool:
        return self._machine(HUB).pid is not None

    def start(self, node_count: int, archives: Archives, mounts: Mapping[str, Path]) -> None:
        """Start an empty cluster whose nodes have these images, and wait until it takes pods."""
        if not 1 <= node_count <= MAX_NODES:
            raise SetupError(f"A local cluster has 1 to {MAX_NODES} nodes, not {node_count}.")
        self.stop()
        shutil.rmtree(self.state.folder, ignore_errors=True)
        self.state.folder.mkdir(mode=0o700, parents=True)
        self.state.logs.mkdir()
        self.state.images.mkdir()
        pause = {"/pause": tools.unpacked("catatonit").read_bytes()}
        self.load({"pause": archive([PAUSE_IMAGE], pause, Entrypoint=["/pause", "-P"]), **archives})
        try:
            self._boot([Node(number + 1) for number in range(node_count)], mounts)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End it, and undo all that it did to the host. Only its logs and settings stay."""
        for name in (*self.nodes, HUB):
            self._machine(name).stop()
            shutil.rmtree(self.state.home(name) / "lib", ignore_errors=True)
        for cgroup in cgroups.load(self.state.cgroups):
            cgroups.remove(cgroup)
        self.state.cgroups.unlink(missing_ok=True)
        self.state.kubeconfig.unlink(missing_ok=True)  # somebody else may get the port next
        shutil.rmtree(self.state.images, ignore_errors=True)

    def load(self, archives: Archives) -> None:
        """Give the nodes these images, now or when they next boot."""
        for name, content in archives.items():
            path = self.state.images / f"{name}.tar"
            if isinstance(content, bytes) and path.exists() and path.read_bytes() == content:
                continue
            path.unlink(missing_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content)
            for node in self.nodes:
                if self.is_powered(node):
                    self.on_node(node, *IMPORT_IMAGES, str(path))

    def is_powered(self, node: str) -> bool:
        return self._machine(self._node(node).name).pid is not None

    def power_off(self, node: str) -> None:
        """Simulate a power cut. The network link goes first, so no peer sees a connection close."""
        network.disconnect_node(self.state, self._node(node))
        self._machine(node).stop()

    def power_on(self, node: str) -> None:
        """Boot a node from its disk, unless it is running, and wait until it takes pods."""
        if self.is_powered(node):
            return
        last_heartbeat = self._heartbeat(node)
        self._machine(node).start()
        network.connect_node(self.state, self._node(node))
        # After a short outage the Node object still says Ready, from before.
        self._wait(lambda: self._heartbeat(node) != last_heartbeat, f"{node}'s kubelet", [node])
        self._wait(lambda: self._takes_pods(node), f"{node} to take pods", [node])

    def partition(self, a: str, b: str) -> AbstractContextManager[None]:
        """Silently drop all traffic between two nodes and their pods. Both still reach the API."""
        return network.partition(self.state, self._node(a), self._node(b))

    def throttle(self, node: str, megabits: int) -> AbstractContextManager[None]:
        """Slow the traffic into a node and its pods to this many megabits a second."""
        return network.throttle(self.state, self._node(node), megabits)

    def on_node(self, node: str, *argv: str, check: bool = True) -> str:
        """Run a program on a node, as root. It sees that node's processes, and no others."""
        return self._machine(self._node(node).name).run(*argv, check=check)

    def _boot(self, nodes: list[Node], mounts: Mapping[str, Path]) -> None:
        name = f"kubecollective-{digest(str(self.state.folder))}"
        subtree = [parent.child(name) for parent in cgroups.own_parents()]
        cgroups.save(subtree, self.state.cgroups)
        for cgroup in subtree:
            cgroups.remove(cgroup)  # left over if the folder of a running cluster was deleted
            cgroups.create(cgroup)
            cgroups.limit(cgroup)
            cgroups.delegate_controllers(cgroup)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            config.write(self.state, nodes, listener.getsockname()[1], mounts)
            self._machine(HUB).start(listener)
        network.configure_hub(self.state)
        for node in nodes:
            self._machine(node.name).start()
            network.connect_node(self.state, node)
        self._wait(self.state.api_ready.exists, "the API server", self.nodes)
        self._wait(lambda: all(map(self._takes_pods, self.nodes)), "the nodes", self.nodes)
        account = ("get", "serviceaccount/default", "--ignore-not-found")
        self._wait(lambda: bool(self.kubectl(*account)), "the controllers", self.nodes)

    def _wait(self, condition: Callable[[], bool], what: str, nodes: list[str]) -> None:
        """Wait long enough to import large images, but raise at once if a machine has died."""

        def holds() -> bool:
            for name in (HUB, *nodes):
                self._machine(name).require_running()
            return condition()

        wait_for(holds, f"{what} (see {self.state.logs})", timeout=900, interval=0.3)

    def _takes_pods(self, node: str) -> bool:
        query = '-o=jsonpath={.status.conditions[?(@.type=="Ready")].status} {.spec.taints[*].key}'
        words = self.kubectl("get", "node", node, "--ignore-not-found", query).split()
        return "True" in words and not {*words} & _UNHEALTHY

    def _heartbeat(self, node: str) -> str:
        """The time of the last one, if any. A node can be Ready 10 s before its first."""
        query = ("--ignore-not-found", "-o=jsonpath={.spec.renewTime}")
        return self.kubectl("get", "lease", node, "--namespace=kube-node-lease", *query)

    def _machine(self, name: str) -> Machine:
        return Machine(self.state, name)

    def _node(self, name: str) -> Node:
        for node in self.state.nodes:
            if node.name == name:
                return node
        raise ValueError(f"There is no node {name!r}. The nodes are {', '.join(self.nodes)}.")


def prepare_host() -> None:
    """Install what a local cluster needs, or say in one line why there can be none here."""
    if sys.platform != "linux" or os.geteuid() != 0:
        raise SetupError(
            "The local cluster needs root on Linux. With Docker and kind, add CLUSTER=kind."
        )
    for folder in (paths.ROOT, paths.cache(), Path(sys.base_prefix)):
        for covered in sandbox.COVERED:
            if folder.is_relative_to(covered):
                raise SetupError(
                    f"Move {folder} out of {covered}: each node has its own {covered}."
                )
    cgroups.own_parents()
    tools.require(ip="iproute2", iptables="iptables", conntrack="conntrack", nsenter="util-linux")
