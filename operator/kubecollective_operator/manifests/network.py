"""The NetworkPolicy of a group.

The sockets of torch's store, Gloo and NCCL have no authentication, so only the group's own pods may
reach them. The two ports that are open to all, the coordinator's and the dashboard's, require the
group's token.
"""

from __future__ import annotations

from typing import Any

from kubecollective.api import CollectiveGroup
from kubecollective_operator.model import names
from kubecollective_worker.contracts.protocol import PORT

_DASHBOARD_PORT = 8265


def network_policy(group: CollectiveGroup) -> dict[str, Any]:
    metadata = group.metadata
    own_pods = {"matchLabels": names.labels(group)}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": names.child_metadata(
            group, f"{names.cluster_name(metadata.name)}-{metadata.uid[:8]}"
        ),
        "spec": {
            "podSelector": own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": own_pods}]},
                {"ports": [{"port": PORT}, {"port": _DASHBOARD_PORT}]},
            ],
        },
    }
