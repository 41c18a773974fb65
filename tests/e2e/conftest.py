"""Groups on the real cluster. Every status that the operator writes must keep the contract."""

from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest

from bench.step_log import step_log
from hack.groups import applied
from tests import status_invariants


@contextmanager
def checked(cluster, namespace, name, spec, **metadata):
    with applied(cluster, namespace, name, spec, **metadata) as group:
        yield group
    for before, after in pairwise(seen.group for seen in group.history):
        if before.metadata.uid == after.metadata.uid:
            status_invariants.check(after.status, before.status)


@contextmanager
def applier(cluster, namespace):
    with ExitStack() as stack:
        yield lambda name, spec, **metadata: stack.enter_context(
            checked(cluster, namespace, name, spec, **metadata)
        )


@pytest.fixture
def log(after_pods):
    """A step log. It outlasts the test, because ranks still write to it while their pods stop."""
    return after_pods.enter_context(step_log())


@pytest.fixture
def apply(cluster, namespace):
    """`apply(name, spec)` gives a `hack.groups.AppliedGroup`, deleted after the test."""
    with applier(cluster, namespace) as function:
        yield function


@pytest.fixture(scope="module")
def module_namespace(new_namespace):
    with new_namespace() as name:
        yield name


@pytest.fixture(scope="module")
def apply_for_module(cluster, module_namespace):
    with applier(cluster, module_namespace) as function:
        yield function
