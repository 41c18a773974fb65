import os
import subprocess
import sys
import textwrap

import pytest

from hack import paths


@pytest.fixture(scope="session")
def root_on_linux():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("namespaces and cgroups need root on Linux")


@pytest.fixture
def run_python():
    """Run a script in a process of its own, which can then enter namespaces."""

    def run(script, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        return subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True, timeout=60)

    return run
