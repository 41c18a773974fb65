"""The network between a local cluster's machines, and the faults that can be injected into it.

Each node has one veth link to a bridge in the hub. No machine has a link to the host or a default
route, so a packet for any other address ends at the first node that sees it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hack.cluster.layout import HUB, HUB_ADDRESS, SERVICE_NETWORK, Node, StateFolder
from hack.cluster.machine import Machine
from hack.waiting import wait_for

_SWITCH = "switch"


def configure_hub(state: StateFolder) -> None:
    hub = Machine(state, HUB)
    # Without an address of its own, a bridge changes it whenever a node comes or goes.
    hub.ip("link", "add", _SWITCH, "address", Node(0).mac, "type", "bridge")
    _configure(hub, _SWITCH, HUB_ADDRESS, state.nodes)


def connect_node(state: StateFolder, node: Node) -> None:
    hub, machine = Machine(state, HUB), Machine(state, node.name)
    far_end = ("name", "eth0", "address", node.mac, "netns", str(machine.require_running()))
    disconnect_node(state, node)
    hub.ip("link", "add", node.name, "type", "veth", "peer", *far_end)
    hub.ip("link", "set", node.name, "master", _SWITCH, "up")
    _configure(machine, "eth0", node.address, [other for other in state.nodes if other != node])


def disconnect_node(state: StateFolder, node: Node) -> None:
    Machine(state, HUB).ip("link", "delete", node.name, check=False)  # it may be gone already


def wait_until_connected() -> None:
    """Inside a machine, wait for its network. Loopback is brought up last, as the signal."""
    flags = Path("/sys/class/net/lo/flags")
    wait_for(lambda: int(flags.read_text(), 16) & 1, "the network", interval=0.02)


@contextmanager
def partition(state: StateFolder, one: Node, other: Node) -> Iterator[None]:
    """Drop packets between two nodes. They are dropped on arrival, so senders get no error."""
    with ExitStack() as heal:
        for here, there in ((one, other), (other, one)):
            machine = Machine(state, here.name)
            rule = ("PREROUTING", "--source", f"{there.address},{there.pod_network}", "-j", "DROP")
            machine.run("iptables", "--wait", "--table=raw", "--insert", *rule)
            heal.callback(_remove_rule, machine, machine.pid, rule)
        yield


@contextmanager
def throttle(state: StateFolder, node: Node, megabits: int) -> Iterator[None]:
    """Limit what the bridge sends to a node."""
    hub, port = Machine(state, HUB), ("dev", node.name, "root")
    bucket = ("rate", f"{megabits}mbit", "burst", "256kb", "latency", "200ms")
    hub.run("tc", "qdisc", "add", *port, "tbf", *bucket)
    try:
        yield
    finally:
        hub.run("tc", "qdisc", "delete", *port)


def _remove_rule(machine: Machine, boot: int | None, rule: tuple[str, ...]) -> None:
    if machine.pid == boot:  # otherwise a power cut has taken the rule with it
        machine.run("iptables", "--wait", "--table=raw", "--delete", *rule)


def _configure(machine: Machine, link: str, address: str, peers: list[Node]) -> None:
    machine.ip("address", "add", f"{address}/24", "dev", link)
    machine.ip("link", "set", link, "up")
    for peer in peers:
        machine.ip("route", "add", peer.pod_network, "via", peer.address)
    if machine.name != HUB:  # a packet needs some route before kube-proxy's rules can redirect it
        machine.ip("route", "add", SERVICE_NETWORK, "dev", link)
    machine.ip("link", "set", "lo", "up")
