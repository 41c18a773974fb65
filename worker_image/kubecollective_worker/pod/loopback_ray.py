"""The `ray` command for a local pod: one of several nodes on this host, all on loopback.

Ray offers one or the other. It replaces a loopback address with the host's outer one, and then
listens on every interface, unless it is told that there will be one node only. So the environment
tells it that, and only the command's own refusal to start a second node is lifted here.
"""

from __future__ import annotations

import sys


def main() -> None:
    del sys.path[0]  # This folder's modules must not hide others of the same name.
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    changes = (
        (ray_constants, "ENABLE_RAY_CLUSTER", True),
        (services, "get_node_ip_address", lambda address=None: "127.0.0.1"),
        # Nothing here uses Ray Client, whose server would take the same port in every group.
        (scripts, "get_ray_client_dependency_error", lambda: ImportError("it is turned off")),
    )
    for module, name, value in changes:
        if not hasattr(module, name):
            sys.exit("OldRay: a local group cannot keep this Ray on loopback. Install Ray 2.61.")
        setattr(module, name, value)
    scripts.main()


if __name__ == "__main__":
    main()
