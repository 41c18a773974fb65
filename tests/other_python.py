"""Runs `other_python_client.py` against a local group, with only cloudpickle beside our source."""

import os
import shutil
import subprocess
from pathlib import Path

import cloudpickle

from hack import paths


def run_client(group, folder, *command):
    """`command` is a Python, and any options. The group needs the actor of examples/actor."""
    libraries = folder / "site-packages"
    shutil.copytree(Path(cloudpickle.__file__).parent, libraries / "cloudpickle")
    shutil.copy(Path(__file__).with_name("other_python_client.py"), folder / "main.py")
    (folder / "own.py").write_text("def double(ctx, x):\n    return 2 * x\n")
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, (*paths.SOURCE_ROOTS, libraries))),
        "PYTHONDONTWRITEBYTECODE": "1",
        # As in one of the group's own pods, where the client needs no other library.
        "KUBECOLLECTIVE_GROUP": group.name,
        "KUBECOLLECTIVE_NAMESPACE": group.namespace,
        "KUBECOLLECTIVE_COORDINATOR": group.status().coordinator.address,
        "RAY_AUTH_TOKEN": group._coordinator.locator.locate().endpoint.token,
    }
    done = subprocess.run(
        [*command, "main.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "all checks have passed"
