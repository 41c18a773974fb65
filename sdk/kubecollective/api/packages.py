"""The part of the status that holds the exact versions of a group's packages."""

from pydantic import Field

from kubecollective.api.model import Model


class RolePackages(Model):
    role: str = ""
    """The role's name."""

    pins: list[str] = Field(default_factory=list)
    """All that its pods have on top of their image, each as `name==version` or `name @ URL`."""


class Packages(Model):
    from_spec: list[str] = Field(default_factory=list)
    """The `spec.packages` that are installed. After a change that fails, the ones before it."""

    added: list[str] = Field(default_factory=list)
    """The requirements that `group.install` has added."""

    roles: list[RolePackages] = Field(default_factory=list)
    """What these were resolved to, for each role whose image lacks any of it."""

    spec_hash: str | None = None
    """The `status.specHash` of the pods that they were resolved in. For other pods they are
    resolved again."""
