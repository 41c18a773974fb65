"""An FSDP2 role sends its weights over real links, and ranks die while it does."""

import pytest
import torch

import kubecollective as kc
from tests.link_calls import identify
from tests.weights_calls import kill_in_update, served, share

#: It starts a group of its own. test_links.py and the unit tests have the essentials.
pytestmark = pytest.mark.slow

MEMBERS = [{"role": "trainer"}, {"role": "rollout"}]
SPEC = {
    "workers": [
        {"role": "trainer", "ranksPerPod": 2},
        {"role": "rollout", "defaultProcessGroup": False},
    ],
    "links": [{"name": name, "backend": name, "members": MEMBERS} for name in ("gloo", "ray")],
    "recovery": {"standby": False, "maxRestarts": 10},
}


@pytest.fixture(scope="module")
def group():
    with kc.local(SPEC, timeout=240) as group:
        yield group


@pytest.mark.parametrize("link", ["gloo", "ray"])
def test_weights_arrive_with_the_next_version(group, link):
    first = share(group, link, 1, torch.float32)
    assert served(group, 1, torch.float32) == (first, True, True)
    assert share(group, link, 2, staging="cpu") == first + 1
    assert served(group, 2) == (first + 1, True, True)


@pytest.mark.parametrize("link", ["gloo", "ray"])
def test_a_sender_that_dies_leaves_a_model_that_refuses_to_run_until_the_next_update(group, link):
    version = share(group, link, 1)
    kill_in_update(group, "trainer", 1, link, 2)
    assert served(group, 2) == (None, False, False)
    assert share(group, link, 3) == version + 2
    assert served(group, 3) == (version + 2, True, True)


@pytest.mark.parametrize("link", ["gloo", "ray"])
def test_a_receiver_that_dies_catches_up_and_costs_the_senders_nothing(group, link):
    version, trainers = share(group, link, 1), identify(group, "trainer")
    kill_in_update(group, "rollout", 0, link, 2)
    assert share(group, link, 3) == version + 2
    assert served(group, 3) == (version + 2, True, True)
    assert identify(group, "trainer") == trainers
