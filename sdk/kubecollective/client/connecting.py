"""The public functions `connect` and `create`, which return a `Group`.

The Kubernetes client is imported only when it is needed, because a group's own pods may lack it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kubecollective.client.coordinator import WAIT_SECONDS, CoordinatorClient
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
    is true of the local group whose folder is in the variable KUBECOLLECTIVE_LOCAL.

    `output` gets each line that the ranks print during this client's calls. None drops them.
    """
    enclosing = FixedLocator.from_environment()
    other_cluster = context is not None or kubeconfig is not None
    if (
        enclosing
        and not other_cluster
        and name in (None, enclosing.name)
        and namespace in (None, enclosing.namespace)
    ):
        return _connect_when_ready(enclosing, timeout, output)
    # Check the variable before the import: a group's pod may lack what that module imports.
    if "KUBECOLLECTIVE_LOCAL" in os.environ and namespace is None and not other_cluster:
        from kubecollective.client.local_resource import LocalResource

        if found := LocalResource.from_environment(name):
            return _connect_when_ready(found, timeout, output)
    if name is None:
        raise ValueError("give the group's name: only in a group's own pods may it be left out")

    from kubecollective.client.cluster_resource import ClusterResource
    from kubecollective.client.kube_client import KubeClient

    return _connect_when_ready(
        ClusterResource(KubeClient(namespace, context, kubeconfig), name), timeout, output
    )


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

    An existing group with the same name and spec is reused, so a notebook's cell can run twice.
    With `wait=False` this returns at once, and the first call waits for the group. A group that
    fails to start is not deleted, so that you can read its status.
    """
    from kubecollective.api import GroupSpec, validate_spec
    from kubecollective.client.cluster_resource import ClusterResource
    from kubecollective.client.kube_client import KubeClient

    parsed = spec if isinstance(spec, GroupSpec) else validate_spec(spec)
    resource = ClusterResource(KubeClient(namespace, context, kubeconfig), name)
    resource.create(parsed)
    coordinator = CoordinatorClient(resource)
    if not wait:
        return Group(coordinator, {role.role: None for role in parsed.workers}, output)
    return Group(coordinator, initial_epochs(coordinator, parsed, timeout), output)


def initial_epochs(
    coordinator: CoordinatorClient, spec: GroupSpec, timeout: float
) -> Mapping[str, int | None]:
    """Wait until a new group is Ready, and return the epoch of each role that takes calls."""
    if not spec.is_job:
        return coordinator.ready_epochs(timeout)
    coordinator.locator.wait("Ready", timeout)  # A job's coordinator may be gone already.
    return {role.role: None for role in spec.workers}


def _connect_when_ready(locator: Locator, timeout: float, output: Output | None) -> Group:
    coordinator = CoordinatorClient(locator)
    return Group(coordinator, coordinator.ready_epochs(timeout), output)
