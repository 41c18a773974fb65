"""Reads the ends of the attempts' output, which the operator has saved in Secrets."""

from __future__ import annotations

import base64
import sys
from collections.abc import Iterator

from kubecollective.api import CollectiveGroup, SavedLog
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.kube_client import ApiError
from kubecollective_worker.contracts import saved_logs
from kubecollective_worker.contracts.saved_logs import RankLog


def read(
    resource: ClusterResource, group: CollectiveGroup, role: str
) -> Iterator[tuple[SavedLog, list[RankLog]]]:
    """Yield the saved attempts of one role, or with "" of all, oldest first."""
    for saved in group.status.history.saved_logs if group.status.history else ():
        if role not in ("", saved.role):
            continue
        try:
            secret = resource.kube.request("GET", resource.kube.path("secrets", saved.secret))
            logs = saved_logs.unpack(base64.b64decode(secret["data"][saved_logs.KEY]))
        except (ApiError, KeyError, ValueError) as error:
            if isinstance(error, ApiError) and error.status == 403:
                print(f"warning: the saved logs cannot be read: {error}", file=sys.stderr)
                return
            if isinstance(error, ApiError) and error.status != 404:
                raise
            print(f"warning: the Secret {saved.secret} holds no log: {error}", file=sys.stderr)
        else:
            yield saved, logs


def describe_attempt(group: CollectiveGroup, role: str, epoch: int) -> str:
    """For example "attempt 2 (epoch 5, RankDied)", numbered as `history` does."""
    history = group.status.history
    attempts = [each for each in history.attempts if each.role == role] if history else []
    earlier = sum(each.count for each in history.earlier if each.role == role) if history else 0
    of_role = f" of role {role}" * (len(group.spec.workers) > 1)
    for number, attempt in enumerate(attempts, earlier + 1):
        if attempt.epoch == epoch:
            outcome = f", {attempt.outcome}" * bool(attempt.outcome)
            return f"attempt {number}{of_role} (epoch {epoch}{outcome})"
    return f"the attempt{of_role} in epoch {epoch}"
