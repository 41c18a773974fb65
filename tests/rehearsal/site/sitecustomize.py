"""Python imports this at start-up in each process of a test's group, from PYTHONPATH."""

import importlib.util
import os
import sys


class AfterTorch:
    """Installs the rehearsal backend when `import torch` has finished."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # Looking for torch is not yet importing it.
        execute = spec.loader.exec_module

        def execute_and_install(module):
            sys.meta_path.remove(self)
            execute(module)
            importlib.import_module("rehearsal_nccl").install()

        spec.loader.exec_module = execute_and_install
        return spec


if os.environ.get("TEST_NCCL_HOST_PER_RANK"):
    # NCCL refuses two ranks on one GPU of one host. It takes these for two hosts, and uses sockets.
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
if os.environ.get("TEST_NCCL_REHEARSAL"):
    sys.meta_path.insert(0, AfterTorch())
