"""`recovery.snapshots.memory` in the pods' requests and limits."""

import pytest

from kubecollective_operator.model import names
from kubecollective_operator.model.namespace import NamespaceRules
from tests.unit.builders import pods, spec

RECOVERY = {"snapshots": {"memory": "1Gi"}}
LIMIT_RANGE = {"default": {"memory": "2Gi"}, "defaultRequest": {"memory": "100Mi"}}


def memory(request=None, limit=None):
    amounts = {"requests": request, "limits": limit}
    return {kind: {"memory": amount} for kind, amount in amounts.items() if amount}


@pytest.mark.parametrize(
    ("given", "ranges", "expected"),
    [
        (memory(), [], memory("1024Mi")),
        (memory("1Gi", "3Gi"), [], memory("2048Mi", "4096Mi")),
        (memory(limit=2**30), [], memory("2048Mi", "2048Mi")),
        (memory(), [LIMIT_RANGE], memory("1124Mi", "3072Mi")),
        (memory(limit="1Gi"), [LIMIT_RANGE], memory("2048Mi", "2048Mi")),
        (memory(), [LIMIT_RANGE | {"max": {"memory": "2Gi"}}], memory("1124Mi", "2048Mi")),
    ],
)
def test_it_is_added_to_what_the_ranks_would_have_had(given, ranges, expected):
    rules = NamespaceRules(container_ranges=tuple(ranges))
    head, worker = pods({"resources": given}, recovery=RECOVERY, rules=rules)
    assert worker["containers"][0]["resources"] == expected
    assert head == pods({"resources": given}, rules=rules)[0]


def test_it_is_added_to_the_resources_of_the_whole_pod():
    role = {"template": {"spec": {"resources": memory("1Gi", "2Gi")}}}
    assert pods(role, recovery=RECOVERY)[1]["resources"] == memory("2048Mi", "3072Mi")


def test_only_another_amount_replaces_the_pods():
    def hash_with(**snapshots):
        return names.spec_hash(spec(recovery={"snapshots": snapshots} if snapshots else {}))

    assert hash_with(memory="1Gi") == hash_with(memory="1024Mi", copies=3)
    assert len({hash_with(), hash_with(memory="1Gi"), hash_with(memory="2Gi")}) == 3
