"""What runs on a node: containerd, the kubelet and kube-proxy."""

from pathlib import Path

from hack.cluster.layout import Node, StateFolder
from hack.cluster.network import wait_until_connected
from hack.cluster.services import Services
from hack.commands import run
from hack.waiting import wait_for

IMPORT_IMAGES = ("ctr", "--namespace=k8s.io", "images", "import")


def start(state: StateFolder, services: Services, node: Node) -> None:
    wait_until_connected()
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    services.start("containerd", f"--config={state.home(node.name) / 'containerd.toml'}")

    def containerd_listens() -> bool:
        services.check()
        return Path("/run/containerd/containerd.sock").exists()

    wait_for(containerd_listens, "containerd", interval=0.05)
    for archive in sorted(state.images.iterdir()):
        run(*IMPORT_IMAGES, archive)
    # A kubelet that finds no API server backs off, and registers later than one that waited.
    wait_for(state.api_ready.exists, "the API server", timeout=180, interval=0.05)
    services.start(
        "kubelet",
        "--config=kubelet.json",
        f"--kubeconfig={state.config / f'{node.name}.kubeconfig'}",
        f"--node-ip={node.address}",
    )
    services.start("kube-proxy", "--config=proxy.json")
