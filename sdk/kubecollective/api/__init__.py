"""The CollectiveGroup resource as pydantic models, shared by the operator and the client."""

from kubecollective.api.group import (
    API_VERSION,
    GROUP,
    GROUP_LABEL,
    KIND,
    PLURAL,
    ROLE_LABEL,
    VERSION,
    CollectiveGroup,
    Metadata,
)
from kubecollective.api.spec import (
    MAX_RANKS,
    Backend,
    Gpu,
    GroupSpec,
    Head,
    Recovery,
    Role,
    Timeouts,
)
from kubecollective.api.status import (
    Condition,
    CoordinatorStatus,
    Failure,
    GroupStatus,
    PodStatus,
    RoleStatus,
    Verification,
)
from kubecollective.api.validation import InvalidSpec, validate_spec

__all__ = [
    "API_VERSION",
    "GROUP",
    "GROUP_LABEL",
    "KIND",
    "MAX_RANKS",
    "PLURAL",
    "ROLE_LABEL",
    "VERSION",
    "Backend",
    "CollectiveGroup",
    "Condition",
    "CoordinatorStatus",
    "Failure",
    "Gpu",
    "GroupSpec",
    "GroupStatus",
    "Head",
    "InvalidSpec",
    "Metadata",
    "PodStatus",
    "Recovery",
    "Role",
    "RoleStatus",
    "Timeouts",
    "Verification",
    "validate_spec",
]
