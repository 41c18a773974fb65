"""`make bench ARGS=coordinator`, or a part of it: `python -m bench.coordinator --help`."""

import argparse
import asyncio

from bench import report
from bench.coordinator import ray_cost, targets
from bench.coordinator.pods import RANKS_PER_POD
from hack import isolated


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.coordinator")
    parser.add_argument("--only", nargs="+", choices=targets.MEASURES, default=targets.MEASURES)
    parser.add_argument("--ranks", nargs="+", type=int, default=[512, 1024, 2048, 4096])
    options = parser.parse_args()
    sizes = sorted(options.ranks)
    if any(size <= 0 or size % RANKS_PER_POD for size in sizes):
        parser.error(f"--ranks takes multiples of {RANKS_PER_POD}, the ranks of one pod")
    isolated.ensure("bench.coordinator")
    ray = ray_cost.measure()
    print(
        f"Ray costs its driver {report.seconds(ray.call_seconds)} for an actor call, "
        f"{ray.driver_bytes >> 20} MiB to connect, and {ray.actor_bytes >> 10} KiB for an actor.\n"
        f"Figures are for {', '.join(map(str, sizes))} simulated ranks.",
        flush=True,
    )
    largest = {}
    for name in options.only:
        measure = targets.MEASURES[name]
        costs = {size: asyncio.run(targets.cost_of(measure, size)) for size in sizes}
        targets.judge(measure, costs, ray)
        largest[name] = costs[sizes[-1]]
    if largest.keys() >= {"idle", "training"}:
        targets.judge_training(largest["idle"], largest["training"])
    targets.judge_memory_in_all(largest.values(), ray)


if __name__ == "__main__":
    main()
