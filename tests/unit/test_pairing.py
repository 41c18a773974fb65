"""Real ledgers and the check that compares them, against a model that keeps every operation."""

import contextvars
import random
import threading
from collections import defaultdict

import pytest
import torch

from kubecollective_worker.contracts.calls import RankOutcome, Reply
from kubecollective_worker.contracts.errors import LeftoverThread
from kubecollective_worker.process_groups import ledger, origins
from kubecollective_worker.process_groups.ledger import Kind, Ledger
from kubecollective_worker.process_groups.origins import Call, Origin
from kubecollective_worker.sequencing import pairing

RANKS = 3


class Role:
    """The ledgers of one process group, and the call that began each operation on it."""

    def __init__(self):
        self.ledgers = [Ledger(rank, RANKS, Kind.ROLE) for rank in range(RANKS)]
        self.collectives = [[] for _ in range(RANKS)]
        self.sends, self.receives = defaultdict(list), defaultdict(list)

    def begin_call(self, call):
        for each in self.ledgers:
            each.begin_call(call)

    def begin(self, rank, call, operation):
        with origins.running(Origin(Call(call))):
            if operation is None:
                self.collectives[rank].append(call)
                return self.ledgers[rank].collective()
            sender, receiver, tag = operation
            sends = rank == sender
            (self.sends if sends else self.receives)[operation].append(call)
            return self.ledgers[rank].message(sends, receiver if sends else sender, tag, object)

    def paired(self):
        return self.sends == self.receives and all(
            c == self.collectives[0] for c in self.collectives
        )

    def verdict(self):
        outcomes = {
            rank: RankOutcome(Reply(b"", groups=("0",)), tallies={"0": each.tally()})
            for rank, each in enumerate(self.ledgers)
        }
        return pairing.in_role(outcomes, RANKS)


def misjudged(seed):
    """Run random calls, some with a fault. Says whether a verdict differed from the model's."""
    rng, role = random.Random(seed), Role()
    for call in "abcd":
        role.begin_call(call)
        programs = [[] for _ in range(RANKS)]
        for _ in range(rng.randint(2, 6)):
            operation = rng.choice([None, (*rng.sample(range(RANKS), 2), rng.randrange(2))])
            origin = call if rng.random() < 0.7 else origins.FORMATION.id
            for rank in operation[:2] if operation else range(RANKS):
                programs[rank].append((origin, operation))
        program, fault = rng.choice(programs), rng.random()
        if fault < 0.1 and program:
            program.pop(rng.randrange(len(program)))
        elif fault < 0.5:
            rng.shuffle(program)
        for rank, program in enumerate(programs):
            for origin, operation in program:
                role.begin(rank, origin, operation)
        if (role.verdict() is None) != role.paired():
            return True
        if not role.paired():
            break
    return False


def test_random_calls_are_refused_exactly_when_something_is_unpaired():
    assert [seed for seed in range(1000) if misjudged(seed)] == []


def test_the_random_calls_catch_a_ledger_that_forgets_which_call_began_what(monkeypatch):
    monkeypatch.setattr(origins, "current", lambda: None)
    assert any(map(misjudged, range(1000)))


@pytest.mark.parametrize("operation", ["collectives", "messages"])
@pytest.mark.parametrize(
    ("first", "second", "crossed"),
    [
        *[("ab", "b", True), ("aa", "b", True), ("aab", "ab", True), ("a", "ab", False)],
        *[("aab", "a", False), ("abb", "ab", False), ("abc", "a", False), ("a", "", False)],
    ],
)
def test_threads_may_be_ahead_on_a_subgroup_but_not_out_of_step(operation, first, second, crossed):
    outcomes = {}
    for rank, calls in enumerate((first, second)):
        own = Ledger(rank, 2, Kind.SUBGROUP)
        own.begin_call("latest")
        for call in calls:
            with origins.running(Origin(Call(call), in_background=True)):
                if operation == "collectives":
                    own.collective()
                else:
                    own.message(rank == 0, 1 - rank, 0, object)
        outcomes[rank] = RankOutcome(Reply(b"", groups=("1",)), tallies={"1": own.tally()})
    assert bool(pairing.in_role(outcomes, 2)) is crossed


def test_ever_new_tags_take_bounded_memory_and_an_unmatched_one_is_still_seen():
    role = Role()
    role.begin_call("a")
    for tag in range(2000):
        for rank in (0, 1):
            role.begin(rank, "a", (0, 1, tag))
    assert role.verdict() is None
    assert len(role.ledgers[0]._positions) <= ledger._TAG_CLASSES
    assert role.ledgers[0].tally().routes is None
    role.begin(0, "a", (0, 1, 5))
    assert "did not all pair" in role.verdict().what


def test_a_thread_that_a_call_left_is_kept_out_of_the_next_epochs_verification():
    forming, errors = Ledger(0, RANKS, Kind.ROLE), []

    def join():
        try:
            forming.collective()
        except LeftoverThread as error:
            errors.append(str(error))

    origins.install()
    with origins.running(Origin(Call("a"))):
        thread = threading.Thread(target=join)
        thread.start()
    thread.join()
    join()  # The verification's own thread.
    assert ["while the ranks verify" in error for error in errors] == [True]
    assert forming.tally().empty


def test_a_backward_pass_keeps_its_origin_on_a_thread_without_the_callers_context():
    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: seen.append(contextvars.Context().run(origins.current)))
    with origins.running(origin := Origin(Call("a"))):
        weight.sum().backward()
    assert (seen, origins.current()) == ([origin], None)


@pytest.mark.parametrize("began", [(1, 1, 1), (1, 0, 1)])
def test_where_torch_has_no_hook_its_own_count_of_unfinished_collectives_decides(began):
    outcomes = {
        rank: RankOutcome(
            Reply(b"", groups=("0",)),
            entered={"0": count} if count else {},
            unfinished=frozenset({"0"} if count else ()),
        )
        for rank, count in enumerate(began)
    }
    found = pairing.in_role(outcomes, RANKS)
    assert (found and found.rank) == (None if all(began) else 1)


@pytest.mark.parametrize(("began", "blamed"), [((0, 0, 1), 2), ((1, 0, 1), 1)])
def test_the_rank_that_differs_from_the_others_is_blamed(began, blamed):
    role = Role()
    role.begin_call("a")
    for rank in range(RANKS):
        if began[rank]:
            role.begin(rank, "a", None)
    assert role.verdict().rank == blamed
