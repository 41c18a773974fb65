"""Which cluster to use, from environment variables. The user's own kubeconfig is never used."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hack import paths
from hack.cluster import kuberay
from hack.errors import SetupError

_PREFIX = "KUBECOLLECTIVE_TEST_"


@dataclass(frozen=True)
class Choice:
    kind: str = "local"  # or "kind", or "named"
    nodes: int | None = None
    kuberay: str = kuberay.VERSION
    built_images: bool = False
    kubeconfig: str = ""
    registry: str = ""
    name: str = ""  # for a test that needs a cluster of its own

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Choice":
        def setting(name: str, default: str = "", *others: str) -> str:
            value = environment.get(_PREFIX + name) or default
            if others and value not in (default, *others):
                allowed = " or ".join((default, *others))
                raise SetupError(f"{_PREFIX}{name} is {value!r}; it must be {allowed}.")
            return value

        nodes = setting("NODES")
        if nodes and not nodes.isdecimal():
            raise SetupError(f"{_PREFIX}NODES is {nodes!r}; it must be a number.")
        if setting("KUBECONFIG") and not setting("REGISTRY"):
            raise SetupError(f"Set {_PREFIX}REGISTRY too: where `make push-images` put the images.")
        return cls(
            kind="named" if setting("KUBECONFIG") else setting("CLUSTER", "local", "kind"),
            nodes=int(nodes) if nodes else None,
            kuberay=setting("KUBERAY", cls.kuberay),
            built_images=setting("IMAGES", "quick", "built") == "built",
            kubeconfig=setting("KUBECONFIG"),
            registry=setting("REGISTRY"),
        )

    @property
    def node_count(self) -> int:
        return 2 if self.nodes is None else self.nodes

    @property
    def folder(self) -> Path:
        """The cluster's folder. Each variant has its own, so as not to disturb the default one."""
        words = ["cluster" if self.kind == "local" else self.kind]
        if self.kuberay != Choice.kuberay:
            words.append(f"kuberay-{self.kuberay}")
        if self.built_images:
            words.append("built")
        if self.name:
            words.append(self.name)
        return paths.LOCAL / "-".join(words)
