"""What a client can reach in a rank's pod through a tunnel.

To add a service, write a module here with a function like `base.Service`, and enter it in the
table. The client reaches it by that name, with `client.tunnels.open_tunnel`.
"""

from __future__ import annotations

from kubecollective_worker.agent.services import files, port, prompt, shell
from kubecollective_worker.agent.services.base import Service

SERVICES: dict[str, Service] = {
    "debugger": prompt.serve,
    "hash_files": files.hash_files,
    "layout": files.layout,
    "list_files": files.list_files,
    "read_files": files.read_files,
    "write_files": files.write_files,
    "port": port.serve,
    "shell": shell.serve,
}
