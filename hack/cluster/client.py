"""What tests, benchmarks and the demo can do with any cluster."""

import json
import os
import secrets
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from hack import paths, tools
from hack.cluster.images import Images
from hack.commands import run
from hack.waiting import wait_for

GPU = "nvidia.com/gpu"
GPU_PRODUCT = "nvidia.com/gpu.product"


@dataclass(frozen=True)
class Cluster:
    kubeconfig: Path
    images: Images
    pull_policy: str = field(default="IfNotPresent", kw_only=True)

    pulls_images: ClassVar[bool] = True

    @property
    def nodes(self) -> list[str]:
        """The nodes that take ordinary pods, by name."""
        selector = "--selector=!node-role.kubernetes.io/control-plane"
        return sorted(
            self.kubectl("get", "nodes", selector, "-o=jsonpath={..metadata.name}").split()
        )

    @property
    def system_node_selector(self) -> dict[str, str]:
        """Where KubeRay and the operator run."""
        return {}

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point kubectl, helm, the plugin and the client at this cluster."""
        programs = [sysconfig.get_path("scripts"), str(tools.clients())]
        others = [folder for folder in os.get_exec_path() if folder not in programs]
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(paths.LOCAL / "kubectl-cache"),
            "PATH": os.pathsep.join([*programs, *others]),
        }

    def kubectl(self, *args: str, input: str | None = None, check: bool = True) -> str:
        """Its output. A failure raises CommandError or, with `check=False`, returns the message."""
        return self._run("kubectl", args, input, check)

    def helm(self, *args: str, input: str | None = None, check: bool = True) -> str:
        return self._run("helm", args, input, check)

    @contextmanager
    def namespace(self, prefix: str = "test") -> Iterator[str]:
        """A fresh namespace that is ready for pods. On leaving, its pods are gone."""
        name = f"{prefix}-{secrets.token_hex(4)}"
        inside = f"--namespace={name}"
        self.kubectl("create", "namespace", name)
        try:
            account = ("get", "serviceaccount/default", inside, "--ignore-not-found")
            wait_for(lambda: self.kubectl(*account), f"the service account of {name}")
            yield name
        finally:
            # Kubernetes would begin to empty the namespace only after 5 s.
            self.kubectl("delete", "collectivegroups", "--all", inside, "--wait=false", check=False)
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
            pods = ("get", "pods", inside, "-o=name")
            wait_for(
                lambda: not self.kubectl(*pods), f"the pods in {name} to go", 180, interval=0.5
            )

    @contextmanager
    def advertise_gpus(self, node: str, count: int, product: str) -> Iterator[None]:
        """Make a node offer GPUs to the scheduler. No device is behind them."""
        if self.kubectl("get", "node", node, r"-o=jsonpath={.status.capacity.nvidia\.com/gpu}"):
            raise ValueError(f"{node} already has GPUs; advertising others would hide them.")
        try:
            self._set_gpus(node, str(count), product)
            yield
        finally:
            self._set_gpus(node, None, None)

    def _set_gpus(self, node: str, count: str | None, product: str | None) -> None:
        patch = {
            "metadata": {"labels": {GPU_PRODUCT: product}},
            "status": {"capacity": {GPU: count}, "allocatable": {GPU: count}},
        }
        self.kubectl(
            "patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps(patch)
        )

    def _run(self, program: str, args: tuple[str, ...], input: str | None, check: bool) -> str:
        # HELM_KUBECONTEXT, HELM_KUBEAPISERVER and their kin would override the kubeconfig.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HELM_KUBE")}
        variables = inherited | tools.GO_SETTINGS | self.environment
        return run(program, *args, input=input, check=check, env=variables)
