"""Points each backend at the network interface that has the host's address in Ray."""

from __future__ import annotations

from kubecollective_worker import backends


def interface_variables(host: str) -> dict[str, str]:
    """The variables that give each backend the interface with the address `host`, if one has it."""
    import ray  # noqa: F401, I001  (Ray brings psutil, and puts it on the path)
    import psutil

    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            variables = filter(None, (backend.interface_variable for backend in backends.ALL))
            return {name: spelling.format(interface) for name, spelling in variables}
    return {}
