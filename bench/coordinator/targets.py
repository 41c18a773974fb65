"""Runs a measure at one size, and prints its figures beside their targets."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from bench import report
from bench.coordinator import measures
from bench.coordinator.group import Cost, Group, with_group
from kubecollective_worker.contracts.limits import MIB

CALL_SECONDS = 0.05
LOOK_SECONDS = 0.1
TRAINING_CORES = 0.05
MEMORY_BYTES = 300 * MIB
#: A cost counts as linear if its share for each rank grows by at most this factor.
LINEAR_FACTOR = 1.5
_TIMEOUT_SECONDS = 900
_NO_RELAYS = "from kubecollective_worker.coordinator import rank_calls as r; r.MAX_DIRECT_RANKS=1e9"


@dataclass(frozen=True)
class RayCost:
    """What real Ray would add to the simulated figures."""

    #: CPU time, in all the driver's threads.
    call_seconds: float = 0.0
    driver_bytes: int = 0
    actor_bytes: int = 0


@dataclass(frozen=True)
class Measure:
    title: str
    run: Callable[[Group], Awaitable[Cost]]
    repeats: int = 1
    #: The targets for all of its CPU time, and for the most that it spends at one stretch.
    seconds: float | None = None
    step_seconds: float | None = None
    job: bool = False
    #: Python that the coordinator's process runs first.
    prelude: str = ""


MEASURES = {
    "call": Measure("A call", measures.plain_call, 9, CALL_SECONDS),
    "baseline": Measure(
        "Baseline: a call with no relays", measures.plain_call, 5, prelude=_NO_RELAYS
    ),
    "mesh": Measure("A call on a mesh", measures.call_on_a_mesh, 9, CALL_SECONDS),
    "prints": Measure("A call in which all print", measures.call_with_output, 9, CALL_SECONDS),
    "all-raise": Measure("A call in which all raise", measures.all_raise, 9, CALL_SECONDS),
    "one-raises": Measure("A call in which one raises", measures.one_raises, 5, CALL_SECONDS),
    "crash": Measure("Blame for a crash", measures.blame_for_a_crash, 3, None, LOOK_SECONDS, True),
    "hang": Measure("Blame for a hang", measures.blame_for_a_hang, 3, None, LOOK_SECONDS, True),
    "idle": Measure("An idle second", measures.idle_second, 9),
    "training": Measure("A second of training", measures.training_second, 9, job=True),
    "reset": Measure("Forming again", measures.reset, 3),
    "stacks": Measure("Stacks", measures.stacks, 3),
    "flood": Measure("A flood of output", measures.flood),
    "errors": Measure("The largest errors", measures.largest_errors),
    "result": Measure("The largest result", measures.largest_result),
}


async def cost_of(measure: Measure, size: int) -> Cost:
    """The mean of the repeats, so that garbage collections count, and the highest peaks."""

    async def repeat(group: Group) -> list[Cost]:
        return [await measure.run(group) for _ in range(measure.repeats)]

    measuring = with_group(repeat, size, measure.job, measure.prelude)
    costs = await asyncio.wait_for(measuring, _TIMEOUT_SECONDS)
    return Cost(
        statistics.mean(cost.cpu_seconds for cost in costs),
        round(statistics.mean(cost.actor_calls for cost in costs)),
        max(cost.longest_step for cost in costs),
        max(cost.peak_bytes for cost in costs),
        max(cost.actors for cost in costs),
    )


def judge(measure: Measure, by_size: Mapping[int, Cost], ray: RayCost) -> None:
    title, costs = measure.title, list(by_size.values())
    totals = [cost.cpu_seconds + cost.actor_calls * ray.call_seconds for cost in costs]
    in_ray = report.seconds(costs[-1].actor_calls * ray.call_seconds)
    found = f"{_times(totals)}, of which {in_ray} for {costs[-1].actor_calls} actor calls"
    if limit := measure.seconds:
        report.verdict(f"{title}, CPU", found, _at_most(limit), max(totals) <= limit)
    else:
        print(f"       {title}, CPU: {found} (no target)", flush=True)
    if limit := measure.step_seconds:
        steps = [cost.longest_step for cost in costs]
        report.verdict(f"{title}, one look", _times(steps), _at_most(limit), max(steps) <= limit)
    if len(costs) > 1:
        growth, most = totals[-1] / totals[0], max(by_size) / min(by_size) * LINEAR_FACTOR
        report.verdict(
            f"{title}, growth", f"{growth:.1f} times", f"at most {most:g}", growth <= most
        )
    _judge_memory(f"{title}, memory", [cost.peak_bytes + ray.driver_bytes for cost in costs])


def judge_training(idle: Cost, training: Cost) -> None:
    """Both have one heartbeat from each pod, so Ray's cost for those is in neither."""
    added = training.cpu_seconds - idle.cpu_seconds
    found, target = f"{added:.1%} of a core", f"under {TRAINING_CORES:.0%}"
    report.verdict("Following the training adds", found, target, added < TRAINING_CORES)


def judge_memory_in_all(costs: Iterable[Cost], ray: RayCost) -> None:
    """Ray's records of the actors are the same in every measure, so only this verdict has them."""
    size, actors = max((c.peak_bytes + c.actors * ray.actor_bytes, c.actors) for c in costs)
    _judge_memory(
        f"Memory in all, with Ray's records of {actors} actors", [size + ray.driver_bytes]
    )


def _judge_memory(title: str, sizes: list[int]) -> None:
    found = ", ".join(f"{size // MIB} MiB" for size in sizes)
    report.verdict(title, found, f"at most {MEMORY_BYTES // MIB} MiB", max(sizes) <= MEMORY_BYTES)


def _times(times: Iterable[float]) -> str:
    return ", ".join(map(report.seconds, times))


def _at_most(seconds: float) -> str:
    return f"at most {report.seconds(seconds)}"
