"""The benchmark's figures, from a log into which a known loss is planted."""

import pytest

from bench.kept_steps import Step, Window


def attempt(pid, numbers, began, saving=(), delay=0.0):
    """Steps of 1 s, of which those in `saving` take longer."""
    steps, started = [], began - 20
    for number in numbers:
        ended = began + 1 + delay * (number in saving)
        steps.append(Step(0, pid, number, began, ended, number in saving, started))
        began = ended
    return steps


@pytest.mark.parametrize("delay", [0, 0.25])
def test_steps_that_are_slowed_by_a_save_count_as_lost_time(delay):
    window = Window(attempt(1, range(40), 0, saving=(10, 11, 30), delay=delay))
    assert (window.plain_step, window.saves) == (1, [10, 30])
    assert window.lost_seconds(1) == pytest.approx(3 * delay)


@pytest.mark.parametrize("resumed", [20, 10])
def test_a_restart_loses_its_pause_and_the_steps_that_are_made_again(resumed):
    window = Window(attempt(1, range(25), 0, saving=(10, 20)) + attempt(2, range(resumed, 40), 33))
    assert window.redone() == [(25 - resumed, 10)]
    assert window.lost_seconds(1) == pytest.approx(8 + 25 - resumed)


def test_waiting_for_a_slower_rank_between_steps_is_no_loss():
    slow = attempt(1, range(40), 0)
    quick = [step._replace(ended=step.ended - 0.2) for step in slow]
    window = Window(quick + [step._replace(rank=1) for step in slow])
    assert window.lost_seconds(window.plain_step) == pytest.approx(0)
