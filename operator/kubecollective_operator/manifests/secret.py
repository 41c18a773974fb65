"""The Secret from which a group's pods and clients read the group's token."""

from __future__ import annotations

from typing import Any

from kubecollective.api import CollectiveGroup
from kubecollective_operator.model import names


def token_secret(group: CollectiveGroup, token: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": names.child_metadata(group, names.secret_name(group.metadata.name, token)),
        "immutable": True,
        "stringData": {"token": token},
    }
