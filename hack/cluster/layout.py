"""The addresses of a local cluster, and the files that it keeps.

The addresses are the same in every cluster, because each has network namespaces of its own.
"""

from dataclasses import dataclass
from pathlib import Path

HUB = "hub"  # the machine that holds the control plane, DNS and the bridge
HUB_ADDRESS = "10.200.0.1"
API_PORT = 6443
API_SERVICE_ADDRESS = "10.96.0.1"
SERVICE_NETWORK = "10.96.0.0/16"
POD_NETWORK = "10.244.0.0/16"
MAX_NODES = 200


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def address(self) -> str:
        return f"10.200.0.{10 + self.number}"

    @property
    def mac(self) -> str:
        """A fixed MAC address, so that its neighbours' ARP entries stay valid after a power cut."""
        return f"02:00:00:00:00:{self.number:02x}"

    @property
    def pod_network(self) -> str:
        return f"10.244.{self.number}.0/24"


@dataclass(frozen=True)
class StateFolder:
    """One cluster's folder."""

    folder: Path

    @property
    def nodes(self) -> list[Node]:
        return [Node(number + 1) for number in range(len(list(self.folder.glob("node*"))))]

    @property
    def kubeconfig(self) -> Path:
        """The kubeconfig for use on the host. It names the relay on loopback."""
        return self.folder / "kubeconfig"

    @property
    def config(self) -> Path:
        return self.folder / "config"

    @property
    def images(self) -> Path:
        """Archives that a node imports when it boots."""
        return self.folder / "images"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def cgroups(self) -> Path:
        return self.folder / "cgroups.json"

    @property
    def api_ready(self) -> Path:
        return self.folder / "api-ready"

    def home(self, machine: str) -> Path:
        return self.folder / machine
