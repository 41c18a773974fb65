"""The benchmark of the coordinator measures the real thing, and catches faults planted in it."""

import asyncio
from dataclasses import replace

import pytest

from bench.coordinator import targets
from bench.coordinator.group import Cost
from bench.coordinator.measures import WrongAnswer
from bench.coordinator.targets import MEASURES, RayCost
from kubecollective_worker.contracts.limits import MIB

BURN = """
import time

def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""
BEFORE_EACH_RESULT = """
from dataclasses import replace
from kubecollective_worker.contracts import websocket

def planted(result, encode=websocket.encode_result_in_parts):
    {}
    return encode(result)

websocket.encode_result_in_parts = planted
"""
SLOW_LOOK = """
from kubecollective_worker.coordinator import diagnosis

def planted(*args, look=diagnosis.certain_cause):
    burn(0.11)
    return look(*args)

diagnosis.certain_cause = planted
"""


def missed(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.partition(":")[0][7:] for line in lines if line.startswith("MISSED")]


def run(name, sizes, prelude=""):
    measure = replace(MEASURES[name], repeats=1, prelude=BURN + MEASURES[name].prelude + prelude)
    costs = {size: asyncio.run(targets.cost_of(measure, size)) for size in sizes}
    targets.judge(measure, costs, RayCost())


@pytest.mark.parametrize("name", MEASURES)
def test_every_measure_gets_right_answers_within_the_memory(name, capsys):
    run(name, [512])
    assert f"{MEASURES[name].title}, memory" not in missed(capsys)


def test_a_call_that_holds_too_much_memory_misses_that_target(capsys):
    run("call", [16], BEFORE_EACH_RESULT.format("ballast = b'x' * (300 << 20)"))
    assert "A call, memory" in missed(capsys)


def test_a_quadratic_call_misses_the_targets_for_time_and_growth(capsys):
    run("call", [128, 512], BEFORE_EACH_RESULT.format("burn(len(result.values) ** 2 / 4e5)"))
    assert missed(capsys) == ["A call, CPU", "A call, growth"]


def test_a_slow_look_for_blame_misses_its_target(capsys):
    run("crash", [16], SLOW_LOOK)
    assert missed(capsys) == ["Blame for a crash, one look"]


def test_a_wrong_value_gives_no_figure():
    fault = "result = replace(result, values=result.values[::-1])"
    with pytest.raises(WrongAnswer, match="the values are wrong"):
        run("call", [16], BEFORE_EACH_RESULT.format(fault))


def test_what_ray_adds_counts_against_the_targets(capsys):
    cost = Cost(cpu_seconds=0.01, actor_calls=100, peak_bytes=200 * MIB, actors=50)
    for ray, expected in [
        (RayCost(), []),
        (RayCost(call_seconds=0.001), ["A call, CPU"]),
        (RayCost(actor_bytes=3 * MIB), ["Memory in all, with Ray's records of 50 actors"]),
    ]:
        targets.judge(MEASURES["call"], {512: cost}, ray)
        targets.judge_memory_in_all([cost], ray)
        assert missed(capsys) == expected
