"""The choice of a role's members: examples, and properties over random histories of pods."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from kubecollective_worker.coordinator import membership
from kubecollective_worker.coordinator.membership import (
    GROW_AFTER_SECONDS,
    STABLE_SECONDS,
    Membership,
    Pod,
    Sizes,
)


def pods(names, **fields):
    return [Pod(name, ("zone", f"node-{name}"), **fields) for name in names]


def running(names):
    return Membership(tuple(names), complete=True, was_below_least=False)


def chosen(current, given, sizes, now=0.0, **options):
    found = membership.choose(current, given, sizes, now, **options)
    return "".join(found.pods) if found.complete else None


@pytest.mark.parametrize(("count", "size"), [(3, 0), (4, 4), (5, 4), (6, 6), (9, 8), (99, 8)])
def test_a_size_is_the_least_plus_whole_steps(count, size):
    assert Sizes(4, 8, 2).fit(count) == size


def test_the_first_members_are_in_the_order_of_the_topology():
    given = [Pod("a", ("z2", "n1")), Pod("b", ("z1", "n3")), Pod("c", ("z1", "n2"))]
    assert chosen(Membership(), given, Sizes(3, 3)) == "cba"


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        (Pod("x", ("zone", "n")), Pod("s", ("far", "m"), ready_since=0)),
        (Pod("x", ("zone", "node-b"), ready_since=0), Pod("s", ("far", "m"), ready_since=0)),
        (Pod("x", ("far", "n"), ready_since=0), Pod("s", ("zone", "m"), ready_since=0)),
    ],
    ids=["checked", "not on the lost pod's node", "near the members"],
)
def test_the_best_spare_takes_the_lost_pods_place(worse, better):
    given = [*pods("ac"), *pods("b", usable=False), worse, better]
    assert chosen(running("abc"), given, Sizes(3, 3)) == "asc"


def test_a_role_starts_without_pods_that_have_no_node_but_waits_for_those_that_do():
    sizes, starting = Sizes(1, 3, shrink_after=30), pods("b", usable=False, starting=True)
    assert chosen(Membership(), pods("a"), sizes) == "a"
    waiting = membership.choose(Membership(), pods("a") + starting, sizes, 100)
    assert chosen(waiting, pods("a") + starting, sizes, 129) is None
    assert chosen(waiting, pods("a") + starting, sizes, 130) == "a"
    assert chosen(waiting, pods("ab"), sizes, 101) == "ab"


def test_pods_that_return_one_after_the_other_make_one_change():
    sizes, first = Sizes(1, 3), pods("a") + pods("b", ready_since=0)
    assert chosen(running("a"), first + pods("c", ready_since=8), sizes, 17) == "a"
    assert chosen(running("a"), first + pods("c", ready_since=8), sizes, 18) == "abc"
    never = pods("c", usable=False, starting=True)
    assert [chosen(running("a"), first + never, sizes, now) for now in (29, 30)] == ["a", "ab"]


def test_a_role_that_is_busy_grows_only_if_it_must_form_again_anyway():
    outside = pods("cd", ready_since=0)
    assert chosen(running("ab"), pods("ab") + outside, Sizes(1, 3), 99, may_grow=False) == "ab"
    assert chosen(running("ab"), pods("a") + outside, Sizes(1, 3), 99, may_grow=False) == "acd"


def test_a_pod_that_comes_and_goes_is_taken_back_ever_more_slowly():
    current, sizes, waits, now = running("ab"), Sizes(1, 2), [], 0
    for lasts in [5] * 8 + [STABLE_SECONDS]:
        lost = now = now + lasts
        current = membership.choose(current, pods("a"), sizes, now)
        while len(current.pods) == 1:
            now += 1
            current = membership.choose(
                current, pods("a") + pods("b", ready_since=lost), sizes, now
            )
        waits.append(now - lost)
    assert waits == [10, 20, 40, 80, 160, 320, 600, 600, 10]


def test_once_growing_has_lasted_a_larger_size_needs_no_long_wait():
    current = replace(running("a"), resized_at=0, grown_at=0, grow_after=600)
    assert chosen(current, pods("a") + pods("b", ready_since=700), Sizes(1, 2), 710) == "ab"


def test_moving_ranks_swaps_with_the_nearest_member_on_another_node():
    given = [Pod(name, (node,)) for name, node in zip("abcd", "xxyz", strict=True)]
    assert membership.moved(running("abcd"), "a", given).pods == tuple("cbad")
    assert membership.moved(running("ab"), "a", given).pods == tuple("ab")


def random_history(chance):
    """Each moment with its pods and sizes. After the faults, all pods are there for a long time."""

    def new_sizes():
        least, step = chance.randint(1, 4), chance.randint(1, 3)
        return Sizes(least, least + step * chance.randint(0, 3), step, chance.choice([0, 5, 30]))

    def new_pod(**fields):
        location = (chance.choice("yz"), f"node{chance.randrange(6)}")
        return Pod(f"pod{next(numbers)}", location, **fields)

    numbers, sizes, now = itertools.count(), new_sizes(), 0.0
    given = [new_pod() for _ in range(chance.randint(0, sizes.most + 2))]
    for _ in range(150):
        now += chance.choice([0, 0.25, 3, 12, 40])
        index = chance.randrange(len(given) + 1)
        if chance.random() < 0.03:
            sizes = new_sizes()
        elif index == len(given) or chance.random() < 0.15:
            given.append(new_pod(usable=False, starting=True))
        elif given[index].usable and chance.random() < 0.4:
            lost = replace(given[index], usable=False, ready_since=math.inf)
            given[index : index + 1] = chance.choice([[], [lost]])
        elif given[index].usable:
            given[index] = replace(given[index], ready_since=min(now, given[index].ready_since))
        else:
            given[index] = replace(given[index], usable=True, starting=False)
        yield now, list(given), sizes
    given = [replace(pod, usable=True, starting=False, ready_since=now) for pod in given]
    given += [new_pod(ready_since=now) for _ in range(sizes.most)]
    for later in range(3):
        yield now + later * STABLE_SECONDS, given, sizes


def check_history(seed):
    current, short_since, last_sizes = Membership(), None, None
    for now, given, sizes in random_history(random.Random(seed)):
        new = membership.choose(current, given, sizes, now)
        assert membership.choose(new, given, sizes, now) == new, "the choice is not stable"
        usable = {pod.uid: pod for pod in given if pod.usable}
        size, old_size = len(new.pods), len(current.pods)
        kept = [uid for uid in current.pods if uid in usable]
        short = len(usable) < old_size
        short_since = (now if short_since is None else short_since) if short else None
        if new.complete:
            assert sizes.fit(size) == size == len(set(new.pods) & usable.keys())
            assert len(set(kept) & set(new.pods)) == min(len(kept), size), "a member was swapped"
        if size == old_size:
            assert all(new.pods.index(uid) == current.pods.index(uid) for uid in kept)
        if sizes == last_sizes and old_size and sizes.fit(old_size) == old_size:
            assert short or (new.complete and size >= old_size), (
                "it has pods, and does not use them"
            )
            if size < old_size and not current.was_below_least:
                assert now - short_since >= sizes.shrink_after, "it shrank too soon"
            if size > old_size:
                assert now - current.resized_at >= GROW_AFTER_SECONDS, "it flaps"
                ready = [p for p in usable.values() if now - p.ready_since >= GROW_AFTER_SECONDS]
                assert len({*kept, *(pod.uid for pod in ready)}) >= size, "it grew too soon"
        if not new.complete and sizes.fit(len(usable)):
            assert now - new.waiting_since < max(sizes.shrink_after, GROW_AFTER_SECONDS)
        if new.complete:
            short_since = None
        current, last_sizes = new, sizes
    assert current.complete and len(current.pods) == sizes.most


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_the_rules_hold_through_any_history(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_history(seed)


def _reversed_places(candidates, size, previous):
    return {candidate.name: index for index, candidate in enumerate(reversed(candidates))}


PLANTED = {
    "it grows at once": (
        membership,
        "_size_to_grow_to",
        lambda _, p, s, n: s.fit(sum(x.usable for x in p)),
    ),
    "it never grows": (membership, "_size_to_grow_to", lambda *_: 0),
    "members lose their places": (membership.placement, "assign", _reversed_places),
    "a lost pod is chosen": (membership, "_best_first", lambda others, _: list(others)),
}


@pytest.mark.parametrize(("owner", "name", "bug"), PLANTED.values(), ids=PLANTED)
def test_the_histories_find_a_planted_bug(owner, name, bug, monkeypatch):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError):
        for seed in range(50):
            check_history(seed)
