"""Makes a group's Secret and NetworkPolicy again if they are deleted.

The RayCluster is replaced by `lifecycle`, and the disruption budget by `running`.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import conditions, lifecycle
from kubecollective_operator.plan.actions import Plan, RepairSecretAndPolicy

_RETRY_SECONDS = 60.0


def add_to(observed: Observation, planned: Plan) -> Plan:
    """Add the repair to a plan, and have it tried again in case it is refused."""
    if not lifecycle.owns_cluster(observed) or conditions.tearing_down(planned.status):
        return planned
    policy = observed.network_policy
    if policy and policy.secret_uid:
        # Only the Secret's creation tells its uid, and a new policy will need it.
        status = conditions.update(planned.status, secret_uid=policy.secret_uid)
        return replace(planned, status=status)
    planned = replace(planned, actions=(*planned.actions, RepairSecretAndPolicy()))
    if policy and not planned.status.secret_uid:
        return planned  # The last release's group, in which nothing is known to be missing.
    retry = min(_RETRY_SECONDS, planned.requeue_after or _RETRY_SECONDS)
    return replace(planned, requeue_after=retry)
