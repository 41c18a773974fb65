"""The CollectiveGroup resource as pydantic models, shared by the operator and the client."""

from kubecollective.api.cpu_pods import CPU_GROUP, CpuPods, CpuPodsStatus
from kubecollective.api.fields import MAX_RANKS, Backend
from kubecollective.api.group import (
    API_VERSION,
    GROUP,
    GROUP_LABEL,
    KIND,
    PLURAL,
    ROLE_LABEL,
    VERSION,
    WAKE_ANNOTATION,
    CollectiveGroup,
    Metadata,
)
from kubecollective.api.packages import Packages, RolePackages
from kubecollective.api.recovery import Recovery, Snapshots, Timeouts
from kubecollective.api.roles import Gpu, Role
from kubecollective.api.runs import DetachedRun
from kubecollective.api.spec import Code, GroupSpec, Head, Link, LinkMember, Requirements
from kubecollective.api.status import (
    Condition,
    CoordinatorStatus,
    Failure,
    GroupStatus,
    LinkStatus,
    PodStatus,
    RoleStatus,
    SpareStatus,
    Verification,
)
from kubecollective.api.training import (
    Attempt,
    EarlierAttempts,
    History,
    Progress,
    SavedLog,
    Stall,
    Straggler,
    TimeSpent,
)
from kubecollective.api.validation import InvalidSpec, validate_spec

__all__ = [
    "API_VERSION",
    "CPU_GROUP",
    "GROUP",
    "GROUP_LABEL",
    "KIND",
    "MAX_RANKS",
    "PLURAL",
    "ROLE_LABEL",
    "VERSION",
    "WAKE_ANNOTATION",
    "Attempt",
    "Backend",
    "Code",
    "CollectiveGroup",
    "Condition",
    "CoordinatorStatus",
    "CpuPods",
    "CpuPodsStatus",
    "DetachedRun",
    "EarlierAttempts",
    "Failure",
    "Gpu",
    "GroupSpec",
    "GroupStatus",
    "Head",
    "History",
    "InvalidSpec",
    "Link",
    "LinkMember",
    "LinkStatus",
    "Metadata",
    "Packages",
    "PodStatus",
    "Progress",
    "Recovery",
    "Requirements",
    "Role",
    "RolePackages",
    "RoleStatus",
    "SavedLog",
    "Snapshots",
    "SpareStatus",
    "Stall",
    "Straggler",
    "TimeSpent",
    "Timeouts",
    "Verification",
    "validate_spec",
]
