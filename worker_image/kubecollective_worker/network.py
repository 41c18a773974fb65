"""Makes Gloo use the address at which Ray knows this host.

Left alone, Gloo advertises whatever the hostname resolves to, which is often loopback.
"""

from __future__ import annotations


def interface_variables(host: str) -> dict[str, str]:
    """The variable that names the interface with the address `host`, if one has it."""
    import ray  # noqa: F401, I001  (Ray brings psutil, and puts it on the path)
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
