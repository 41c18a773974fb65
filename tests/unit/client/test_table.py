"""A group's table for IPython, from a stand-in for the API server's object."""

import threading
from types import SimpleNamespace

from kubecollective.api import CollectiveGroup
from kubecollective.client import table
from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.client.group import Group
from kubecollective.errors import GroupUnavailable


def group_of(read):
    locator = SimpleNamespace(name="demo", namespace="team", read=read)
    return Group(CoordinatorClient(locator), {"trainer": 1, "rollout": 1}, None)


def stored(trainers=1, **status):
    pods = [{"name": f"t{n}", "node": "a", "firstRank": 2 * n} for n in range(trainers)]
    roles = [
        {"role": "trainer", "pods": pods},
        {"role": "rollout", "pods": [{"name": "r0", "node": "b"}]},
    ]
    document = {
        "metadata": {"name": "demo", "generation": 1},
        "spec": {"workers": [{"role": "trainer", "ranksPerPod": 2}, {"role": "rollout"}]},
        "status": {"observedGeneration": 1, "phase": "Recovering", "workers": roles, **status},
    }
    return group_of(lambda: CollectiveGroup.model_validate(document))


def test_the_table_has_a_row_for_each_pod_and_a_role_has_only_its_own():
    ready = [{"type": "Ready", "status": "True"}]
    group = stored(
        phase="Ready", conditions=ready, readyRanks=3, worldSize=3, backend="gloo", epoch=4
    )
    assert group._repr_mimebundle_()["text/plain"].splitlines() == [
        "Group team/demo",
        "Ready: 3/3 ranks, backend gloo, epoch 4, restarts 0",
        "Node  Role     Ranks  Pod",
        "a     trainer  0-1    t0",
        "b     rollout  0      r0",
    ]
    assert "t0" not in group.role("rollout")._repr_mimebundle_()["text/html"]


def test_a_large_group_says_how_many_pods_are_left_out():
    text = stored(trainers=511)._repr_mimebundle_()["text/plain"]
    assert "the first 32 of 512 pods" in text
    assert len(text.splitlines()) == 36


def test_a_users_text_stays_text():
    shown = stored(lastFailure={"message": "<script>\x1b[2J\n"})._repr_mimebundle_()
    assert "&lt;script&gt;" in shown["text/html"]
    assert r"<script>\x1b[2J\n" in shown["text/plain"]


def test_an_unreachable_group_is_shown_with_the_reason_and_repr_asks_nothing(monkeypatch):
    asked, answer = [], threading.Event()

    def refuse():
        asked.append(True)
        raise GroupUnavailable("no <route>")

    group = group_of(refuse)
    assert repr([group, group.role("rollout")]).count("team/demo") == 2
    assert not asked
    assert "cannot be read: no &lt;route&gt;" in group._repr_mimebundle_()["text/html"]
    monkeypatch.setattr(table, "_READ_SECONDS", 0.01)
    assert "no answer within" in group_of(answer.wait)._repr_mimebundle_()["text/plain"]
    answer.set()
