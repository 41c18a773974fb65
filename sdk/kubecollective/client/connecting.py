"""`connect` and `create`.

The Kubernetes client is imported only when it is needed, because a group's own pods may lack it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kubecollective.client.coordinator import WAIT_SECONDS, Coordinator
from kubecollective.client.group import Group
from kubecollective.client.locator import FixedLocator, Locator
from kubecollective.client.output import Output, print_line

if TYPE_CHECKING:
    from kubecollective.api import GroupSpec


def connect(
    name: str | None = None,
    namespace: str | None = None,
    *,
    context: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    timeout: float = WAIT_SECONDS,
    output: Output | None = print_line,
) -> Group:
    """Wait until a group is Ready, and return a client of it.

    The cluster and the default namespace are found as kubectl finds them. In one of a group's own
    pods, no credentials are needed to reach that group, and its name may be left out. The same
    holds for the local group that KUBECOLLECTIVE_LOCAL names.

    `output` gets each line that the ranks print during this client's calls. None drops them.
    """
    own = FixedLocator.from_environment()
    elsewhere = context is not None or kubeconfig is not None
    if own and not elsewhere and name in (None, own.name) and namespace in (None, own.namespace):
        return attach(own, timeout, output)
    # The variable is tested here too, because a pod may lack what that module imports.
    if "KUBECOLLECTIVE_LOCAL" in os.environ and namespace is None and not elsewhere:
        from kubecollective.client.local_resource import LocalResource

        if found := LocalResource.from_environment(name):
            return attach(found, timeout, output)
    if name is None:
        raise ValueError("give the group's name: only in a group's own pods may it be left out")

    from kubecollective.client.cluster import Cluster
    from kubecollective.client.resource import Resource

    return attach(Resource(Cluster(namespace, context, kubeconfig), name), timeout, output)


def create(
    name: str,
    spec: Mapping[str, Any] | GroupSpec,
    namespace: str | None = None,
    *,
    context: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    wait: bool = True,
    timeout: float = WAIT_SECONDS,
    output: Output | None = print_line,
) -> Group:
    """Create a group from a spec, written as in YAML, and connect to it.

    A group of that name with the same spec is used as it is, so a notebook's cell can run twice.
    Without `wait`, the first call does the waiting. A group that fails to start is kept, for its
    status to be read.
    """
    from kubecollective.api import GroupSpec, validate_spec
    from kubecollective.client.cluster import Cluster
    from kubecollective.client.resource import Resource

    parsed = spec if isinstance(spec, GroupSpec) else validate_spec(spec)
    resource = Resource(Cluster(namespace, context, kubeconfig), name)
    resource.create(parsed)
    coordinator = Coordinator(resource)
    if not wait:
        return Group(coordinator, {role.role: None for role in parsed.workers}, output)
    return Group(coordinator, first_epochs(coordinator, parsed, timeout), output)


def first_epochs(
    coordinator: Coordinator, spec: GroupSpec, timeout: float
) -> Mapping[str, int | None]:
    """Wait until a new group is Ready, and return the epoch of each role that takes calls."""
    if not spec.is_job:
        return coordinator.ready_epochs(timeout)
    coordinator.locator.wait("Ready", timeout)  # A job's coordinator may be gone already.
    return {role.role: None for role in spec.workers}


def attach(locator: Locator, timeout: float, output: Output | None) -> Group:
    coordinator = Coordinator(locator)
    return Group(coordinator, coordinator.ready_epochs(timeout), output)
