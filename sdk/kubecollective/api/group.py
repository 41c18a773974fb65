"""The CollectiveGroup object, and its API group, version, labels and annotations."""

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
#: Resumes an idle group. Its value must be the time at which the group was suspended.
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
    """A set of ranks that share a live communicator. It is Ready when every rank has joined and a
    test collective has returned the right values."""

    api_version: str = API_VERSION
    kind: str = KIND
    metadata: Metadata

    spec: GroupSpec
    """The desired state of the group."""

    status: GroupStatus = GroupStatus()
    """The state of the group, as the operator last observed it."""

    def to_manifest(self) -> dict[str, Any]:
        """Return the manifest that creates this group. It holds only the fields that were set."""
        return {"apiVersion": self.api_version, "kind": self.kind} | self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_unset=True, exclude={"status"}
        )
