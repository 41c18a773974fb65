"""Benchmarks `kc.aggregate` against one actor that sums the results, on two Ray nodes.

Both get the same lazy stream of tasks, half on each node, and the times include those tasks. The
nodes share a network namespace of their own, so its loopback counter shows all that they send:
the results that cross nodes, and Ray's own calls.
"""

import argparse
import collections
import functools
import operator
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.cluster_utils import Cluster

import kubecollective as kc
from bench import report
from hack import isolated

# The count, the bytes of each, the most that ours may take of the actor's time, and the rounds.
CASES = {"small": (100_000, 64, 1.0, 1), "large": (2_000, 4 << 20, 0.5, 3)}
_STORE_BYTES = 1 << 30


class Collector:
    def __init__(self) -> None:
        self.total: Any = 0

    def add(self, value: Any) -> None:
        self.total += value

    def result(self) -> Any:
        return self.total


def results(count: int, size: int) -> Iterator[Any]:
    ones = ray.remote(lambda: np.ones(size // 4, dtype=np.float32))
    makers = [ones.options(resources={node: 1}) for node in "ab"]
    return (makers[number % 2].remote() for number in range(count))


def sum_in_actor(collector: Any, refs: Iterator[Any], window: int) -> Any:
    calls: collections.deque[Any] = collections.deque()
    for ref in refs:
        calls.append(collector.add.remote(ref))
        if len(calls) >= window:
            ray.get([calls.popleft() for _ in range(window // 4)])
    return ray.get(collector.result.remote())


def measure(run: Callable[[], Any], count: int) -> tuple[float, int]:
    """Check the sum that `run` returns. Returns its seconds, and the bytes that it sent."""
    before, start = _loopback_bytes(), time.perf_counter()
    if not np.all(run() == count):
        raise RuntimeError("The sum is wrong.")
    return time.perf_counter() - start, _loopback_bytes() - before


def compare(count: int, size: int, at_most: float, rounds: int) -> None:
    window = min(1024, _STORE_BYTES // 2 // size)  # what aggregate chooses
    ours, actor = [], []
    for _ in range(rounds):
        # Neither side's time includes starting its processes. Ray ends idle ones after a second.
        kc.aggregate(results(window * 2, size), operator.iadd)
        took, our_bytes = measure(lambda: kc.aggregate(results(count, size), operator.iadd), count)
        ours.append(took)
        collector = ray.remote(num_cpus=0, resources={"a": 0.01})(Collector).remote()
        ray.get(collector.result.remote())
        run = functools.partial(sum_in_actor, collector, results(count, size), window)
        took, its_bytes = measure(run, count)
        actor.append(took)
    report.compare(f"{count:,} results of {size:,} bytes", ours, "one actor", actor, at_most)
    print(f"       sent: {our_bytes / 2**20:,.0f} MiB; one actor {its_bytes / 2**20:,.0f} MiB")


def _loopback_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)


def main() -> None:
    isolated.ensure("bench.aggregate")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    only = parser.parse_args().only
    cluster = Cluster()
    try:
        for node in "ab":
            options = {"object_store_memory": _STORE_BYTES, "include_dashboard": False}
            cluster.add_node(num_cpus=1, resources={node: 2}, **options)
        ray.init(address=cluster.address, log_to_driver=False)
        for name in [only] if only else CASES:
            compare(*CASES[name])
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
