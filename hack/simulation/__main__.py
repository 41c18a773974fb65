"""Fetch what a simulation needs while there is a network, then run a command without one."""

import sys

from hack import isolated, tools
from hack.errors import SetupError
from hack.simulation import downloads

try:
    tools.clients()
    tools.servers()
    downloads.promtool()
    downloads.ray_cluster_crd()
    downloads.integration_crds()
except SetupError as error:
    sys.exit(str(error))
isolated.main(sys.argv[1:])
