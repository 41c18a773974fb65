"""The whole object, and the names under which Kubernetes knows it."""

from typing import Any, Final

from pydantic import Field

from kubecollective.api.model import Model
from kubecollective.api.spec import GroupSpec
from kubecollective.api.status import GroupStatus

GROUP: Final = "kubecollective.io"
VERSION: Final = "v1alpha1"
API_VERSION: Final = f"{GROUP}/{VERSION}"
KIND: Final = "CollectiveGroup"
PLURAL: Final = "collectivegroups"
GROUP_LABEL: Final = f"{GROUP}/group"
ROLE_LABEL: Final = f"{GROUP}/role"
#: Set to the time at which an idle group was suspended, it brings the group back.
WAKE_ANNOTATION: Final = f"{GROUP}/wake"


class Metadata(Model):
    """The part of Kubernetes' ObjectMeta that this project reads."""

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: list[str] = Field(default_factory=list)


class CollectiveGroup(Model):
    """A set of ranks that share a live communicator. It is Ready when every rank has joined and
    a collective has given the right values."""

    api_version: str = API_VERSION
    kind: str = KIND
    metadata: Metadata

    spec: GroupSpec
    """The group to form."""

    status: GroupStatus = GroupStatus()
    """The group as the operator last saw it."""

    def to_manifest(self) -> dict[str, Any]:
        """Return what to send to create this group: only the fields that were given."""
        return {"apiVersion": self.api_version, "kind": self.kind} | self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_unset=True, exclude={"status"}
        )
