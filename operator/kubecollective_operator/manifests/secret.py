"""A group's Secrets: the token of its pods and clients, and its attempts' logs."""

from __future__ import annotations

import base64
from typing import Any

from kubecollective.api import GROUP, CollectiveGroup
from kubecollective_operator.model import names
from kubecollective_worker.contracts import saved_logs


def token_secret(group: CollectiveGroup, token: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": names.child_metadata(group, names.secret_name(group.metadata.name, token)),
        "immutable": True,
        "stringData": {"token": token},
    }


def log_secret(group: CollectiveGroup, name: str, packed: bytes) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": names.child_metadata(group, name),
        "type": f"{GROUP}/log",
        "immutable": True,
        "data": {saved_logs.KEY: base64.b64encode(packed).decode()},
    }
