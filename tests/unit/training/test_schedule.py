"""When a rank reads its flight recorder."""

import pytest

from kubecollective_worker.rank.training.schedule import Schedule


def readings(step_at, until, cost=lambda _: 0.02):
    """The whole seconds at which it is read, if a step that begins at a time takes `step_at` it."""
    schedule, now, found = Schedule(), 1.0, []
    while now < until:
        now += (seconds := step_at(now))
        if schedule.ends_period(now, seconds) and schedule.is_due(now):
            schedule.measured(cost(now))
            found.append(int(now))
    return found


def test_steady_steps_are_measured_often_at_first_and_then_seldom():
    assert readings(lambda _: 0.05, 100) == [1, 4, 8, 12, 32, 64, 96]


def test_steps_that_a_straggler_makes_longer_are_measured_four_times_and_so_is_its_end():
    found = readings(lambda now: 0.056 if 41 < now < 73 else 0.05, 100)
    assert found[4:] == [32, 44, 48, 52, 56, 64, 76, 80, 84, 88, 96]


@pytest.mark.parametrize(("before", "after"), [(0.067, 0.078), (0.078, 0.067)])
def test_a_change_is_seen_even_if_a_measurement_holds_half_of_it(before, after):
    def step_at(now):
        return before if now < 60 else (before + after) / 2 if now < 64 else after

    assert readings(step_at, 75)[-3:] == [64, 68, 72]


def test_a_pause_is_no_change():
    assert readings(lambda now: 3 if 41 < now < 42 else 0.05, 60)[4:] == [32]


def test_slow_steps_are_measured_until_there_are_enough_for_two_measurements():
    assert readings(lambda now: 2.5 if now > 100 else 2, 150)[-2:] == [146, 148]


def test_costly_readings_are_made_less_often():
    assert readings(lambda _: 0.05, 300, cost=lambda _: 0.1)[-2:] == [128, 256]


def test_one_costly_reading_does_not_delay_the_next():
    found = readings(
        lambda now: 0.06 if now > 41 else 0.05, 60, cost=lambda now: 0.1 * (44 < now < 45)
    )
    assert found[4:] == [32, 44, 48, 52, 56]
