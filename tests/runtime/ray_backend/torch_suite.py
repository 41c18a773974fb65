"""Runs the backend tests in torch's wheel against the ray backend.

    python -m hack.isolated python -m tests.runtime.ray_backend.torch_suite [--pods N] [PATTERN]

The suite is imported as if for Gloo, so that it selects every test that Gloo gets, and is then
pointed at ours. A test that fails is run on Gloo too, and counts only if it passes there.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest

import torch.distributed as dist

from kubecollective_worker import ray_backend
from kubecollective_worker.ray_backend.rendezvous import LOCALITY_VARIABLE
from tests.runtime.ray_backend.ranks import ray_node

WORLD_SIZE = 8  # the least at which the suite runs its tests of subgroups
_SECONDS = 120


class _AlsoGloo(str):
    """A backend's name that also takes the branches which tests have for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


class Suite:
    def __init__(self, world_size=WORLD_SIZE, pods=1):
        self._world_size, self._pods = world_size, pods
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size), OMP_NUM_THREADS="1")
        os.environ["INIT_METHOD"] = "file://"  # each test gets its own; some run only with a file
        import torch._dynamo  # noqa: F401 - once here, and not in every rank
        from torch.testing._internal import common_distributed, common_utils
        from torch.testing._internal.distributed import distributed_test

        class Case(
            distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
        ):
            def run_test(self, *args):
                assert dist.get_backend() == distributed_test.BACKEND
                distributed_test.BACKEND = _AlsoGloo(distributed_test.BACKEND)
                super().run_test(*args)

        ray_backend.register()
        common_utils.SEED = 1234  # which the suite's own main() would set
        for backends in common_distributed.DistTestCases.backend_feature.values():
            backends.add("ray")
        self._module, self._case = distributed_test, Case
        self._skips = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
        self.names = unittest.defaultTestLoader.getTestCaseNames(Case)

    def run(self, name, backend):
        """Return "passed", "skipped" or "failed", and what the ranks printed."""
        test = getattr(self._case, name)
        if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
            return "skipped", ""
        with tempfile.TemporaryDirectory() as folder:
            for part in ("barrier", "test_dir"):
                os.mkdir(f"{folder}/{part}")
            fork = multiprocessing.get_context("fork")
            ranks = [
                fork.Process(target=self._rank, args=(rank, name, backend, folder))
                for rank in range(self._world_size)
            ]
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + _SECONDS
            while time.monotonic() < deadline and not self._failed(ranks):
                if not (running := [rank.sentinel for rank in ranks if rank.is_alive()]):
                    break
                multiprocessing.connection.wait(running, 1)
            for rank in ranks:
                rank.kill()
                rank.join()
            with open(f"{folder}/output") as output:
                skipped = any(rank.exitcode for rank in ranks)
                outcome = "failed" if self._failed(ranks) else "skipped" if skipped else "passed"
                return outcome, output.read()

    def _failed(self, ranks):
        return any(rank.exitcode not in (None, 0, *self._skips) for rank in ranks)

    def _rank(self, rank, name, backend, folder):
        output = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(BACKEND=backend, TEMP_DIR=folder)
        os.environ[LOCALITY_VARIABLE] = str(rank * self._pods // self._world_size)
        self._module.BACKEND = backend
        self._module.INIT_METHOD = f"file://{folder}/another-store"
        pipe, _unused = multiprocessing.Pipe()
        self._case._run(rank, name, f"{folder}/store", pipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--world-size", type=int, default=WORLD_SIZE)
    parser.add_argument("--pods", type=int, default=1, help="how many to split the ranks into")
    options = parser.parse_args()
    with ray_node() if options.pods > 1 else contextlib.nullcontext({}) as environment:
        os.environ.update(environment)
        _run_all(Suite(options.world_size, options.pods), options.pattern)


def _run_all(suite, pattern):
    counts = collections.Counter()
    for name in filter(re.compile(pattern).search, suite.names):
        outcome, output = suite.run(name, "ray")
        if outcome == "failed" and suite.run(name, "gloo")[0] != "passed":
            outcome = "failed on Gloo too"
        counts[outcome] += 1
        print(f"{name}: {outcome}", output if outcome == "failed" else "", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(bool(counts["failed"] or not counts["passed"]))


if __name__ == "__main__":
    main()
