"""The `ray` command for a local pod, patched to run several nodes on this host's loopback.

Ray supports several nodes or loopback, but not both: it replaces a loopback address with the host's
external one, and listens on every interface, unless it is told that there will be only one node.
So the environment tells it that, and this script disables only the command's own refusal to start a
second node.
"""

from __future__ import annotations

import sys


def main() -> None:
    del sys.path[0]  # This folder's modules must not shadow others of the same name.
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    patches = (
        (ray_constants, "ENABLE_RAY_CLUSTER", True),
        (services, "get_node_ip_address", lambda address=None: "127.0.0.1"),
        # Nothing here uses Ray Client, whose server would take the same port in every group.
        (scripts, "get_ray_client_dependency_error", lambda: ImportError("it is turned off")),
    )
    for module, name, value in patches:
        if not hasattr(module, name):
            sys.exit("OldRay: a local group cannot keep this Ray on loopback. Install Ray 2.61.")
        setattr(module, name, value)
    scripts.main()


if __name__ == "__main__":
    main()
