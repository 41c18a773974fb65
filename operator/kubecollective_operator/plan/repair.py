"""Makes a group's Secret and NetworkPolicy again if they are deleted.

The RayCluster is replaced by `lifecycle`, and the disruption budget by `running`.
"""

from __future__ import annotations

from dataclasses import replace

from kubecollective_operator.model.observation import Observation
from kubecollective_operator.plan import conditions, lifecycle
from kubecollective_operator.plan.actions import Plan, RepairSecretAndPolicy


def add_to(observed: Observation, planned: Plan) -> Plan:
    """Add the repair to a plan, as its last action, so that a refusal holds up no other."""
    if not lifecycle.owns_cluster(observed) or conditions.tearing_down(planned.status):
        return planned
    policy = observed.network_policy
    if policy and policy.secret_uid:
        # Only the Secret's creation tells its uid, and a new policy will need it.
        status = conditions.update(planned.status, secret_uid=policy.secret_uid)
        return replace(planned, status=status)
    return replace(planned, actions=(*planned.actions, RepairSecretAndPolicy()))
