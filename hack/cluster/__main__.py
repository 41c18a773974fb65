"""The command line behind `make up`, `make down`, and the targets that need a cluster."""

import argparse
import os
import shlex
import signal
import subprocess
import sys

from hack import paths, tools
from hack.cluster import docker, lifecycle
from hack.cluster.choice import Choice
from hack.cluster.client import Cluster
from hack.cluster.images import Images
from hack.errors import SetupError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hack.cluster", description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("up", help="start what is not running, and deploy the operator afresh")
    verbs.add_parser("down", help="stop the cluster")
    verbs.add_parser("push-images", help="build and push the images for a named cluster")
    run = verbs.add_parser("run", help="run a command on the cluster, started for it if need be")
    run.add_argument("program")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    choice = Choice.from_environment()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up then, too

    if options.verb == "up":
        cluster = lifecycle.up(choice)
        _write_env(cluster)
        print(f"Up, with {', '.join(cluster.nodes)}. To use it: . .local/env")
    elif options.verb == "down":
        lifecycle.down(choice)
    elif options.verb == "push-images":
        if not choice.registry:
            raise SetupError("Set KUBECOLLECTIVE_TEST_REGISTRY to where the images should go.")
        docker.push(Images.under(choice.registry))
    else:
        with lifecycle.running_cluster(choice, redeploy=True) as cluster:
            command = [options.program, *options.arguments]
            return subprocess.call(command, env=os.environ | cluster.environment)
    return 0


def _write_env(cluster: Cluster) -> None:
    values = {name: shlex.quote(value) for name, value in cluster.environment.items()}
    values["PATH"] = shlex.quote(f"{paths.VENV / 'bin'}:{tools.clients()}") + ':"$PATH"'
    (paths.LOCAL / "env").write_text("".join(f"export {k}={v}\n" for k, v in values.items()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (SetupError, TimeoutError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
