"""A user's program for a group of `specs.WARM`, written for the release.

`python client_program.py NAMESPACE NAME` runs each check with whichever client is on PYTHONPATH,
and prints a JSON object: by check, its traceback, or "" if it passed.

Annotations are evaluated here, so each `ctx: kc.Context` puts that class's path in a pickle.
"""

import hashlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

import pytest

import kubecollective as kc
from kubecollective import all_gather, all_reduce


def runtime_digest(package):
    """Identifies the source of a `kubecollective_worker` folder."""
    files = sorted(Path(package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def the_ranks_and_the_client_run_the_expected_versions(group):
    def version(ctx=None):
        import kubecollective_worker

        return runtime_digest(kubecollective_worker.__path__[0])

    assert group.role("rollout").run(version) == [os.environ["EXPECTED_RUNTIME"]]
    assert version() == os.environ["EXPECTED_CLIENT"]


def a_function_annotated_with_context_runs(group):
    def place(ctx: kc.Context, offset):
        return isinstance(ctx, kc.Context), ctx.rank + offset, ctx.world_size

    assert group.role("trainer").run(place, offset=10) == [(True, 10, 2), (True, 11, 2)]


def a_function_uses_collectives_imported_by_name(group):
    def add(ctx):
        return all_reduce(ctx.rank + 1), all_gather(ctx.rank)

    assert group.role("trainer").run(add) == [(3, [0, 1])] * 2


def a_function_uses_collectives_through_the_package(group):
    assert group.role("trainer").run(lambda ctx: kc.broadcast(ctx.rank, src=1)) == [1, 1]


def a_seat_comes_back_and_can_be_sent_again(group):
    trainer = group.role("trainer")
    seat = trainer.rank(1).submit(lambda ctx: ctx.seat).result(60)
    assert (seat.role, seat.rank, seat.world_size, seat.backend) == ("trainer", 1, 2, "gloo")
    assert trainer.run(lambda ctx, sent: ctx.seat == sent, seat) == [False, True]


def a_rendezvous_comes_back_from_both_sides_of_a_link(group):
    def side(ctx):
        return ctx.rendezvous("weights") if ctx.rank == 0 else None

    found = group.together({"trainer": side, "rollout": side}, timeout=60)
    trainer, rollout = found["trainer"][0], found["rollout"][0]
    assert (trainer.rank, rollout.rank, rollout.world_size) == (0, 1, 2)
    assert trainer.master_port == rollout.master_port > 0


def a_ranks_exception_arrives_with_its_cause(group):
    def fail(ctx, error):
        if ctx.rank == 1:
            raise error("planned")

    for error in (KeyError, kc.Error):
        with pytest.raises(kc.RankError, match="planned") as caught:
            group.role("trainer").run(fail, error)
        assert (caught.value.rank, type(caught.value.__cause__)) == (1, error)
        assert "in fail" in caught.value.traceback


def a_ranks_output_arrives(group):
    lines = []
    with kc.connect(group.name, group.namespace, output=lambda *line: lines.append(line)) as other:
        other.role("rollout").run(lambda ctx: print("hello"))
    assert [(rank, line.strip()) for rank, line in lines] == [(0, "hello")]


def a_call_to_no_rank_is_refused(group):
    with pytest.raises(kc.CallRefused):
        group.role("trainer").rank(9).run(lambda ctx: None)


def a_timeout_interrupts_a_call_and_keeps_the_state(group):
    rollout = group.role("rollout")
    rollout.run(lambda ctx: ctx.state.update(before_timeout=True))
    with pytest.raises(TimeoutError):
        rollout.run(lambda ctx: time.sleep(600), timeout=0.2)
    assert rollout.run(lambda ctx: ctx.state["before_timeout"]) == [True]


def a_rank_that_dies_is_reported_and_replaced(group):
    rollout = group.role("rollout")
    with pytest.raises(kc.GroupReformed):
        rollout.run(lambda ctx: os._exit(1))
    assert rollout.run(lambda ctx: ctx.state, timeout=120) == [{}]


CHECKS = [
    the_ranks_and_the_client_run_the_expected_versions,
    a_function_annotated_with_context_runs,
    a_function_uses_collectives_imported_by_name,
    a_function_uses_collectives_through_the_package,
    a_seat_comes_back_and_can_be_sent_again,
    a_rendezvous_comes_back_from_both_sides_of_a_link,
    a_ranks_exception_arrives_with_its_cause,
    a_ranks_output_arrives,
    a_call_to_no_rank_is_refused,
    a_timeout_interrupts_a_call_and_keeps_the_state,
    a_rank_that_dies_is_reported_and_replaced,
]


def main(namespace, name):
    failures = dict.fromkeys((check.__name__ for check in CHECKS), "")
    with kc.connect(name, namespace, timeout=120, output=None) as group:
        for check in CHECKS:
            try:
                check(group)
            except (Exception, pytest.fail.Exception):
                failures[check.__name__] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
