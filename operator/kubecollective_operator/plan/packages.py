"""Stores the versions that a coordinator has resolved, for the next one, and says how it went."""

from __future__ import annotations

from kubecollective.api import GroupStatus, Packages, RolePackages
from kubecollective.api.fields import MAX_ROLES
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Cause, Observation
from kubecollective_operator.plan import conditions
from kubecollective_worker.contracts.packages import (
    INSTALL_FAILED,
    PackageLock,
    PackagesReport,
    RolePins,
    lock_refusal,
)
from kubecollective_worker.contracts.protocol import Report
from kubecollective_worker.contracts.text import plain

_INSTALLED = Cause("Installed", "The packages are installed. status.packages has their versions.")
_INSTALLED_FOR_RANKS = Cause(
    _INSTALLED.reason, f"{_INSTALLED.message} Tasks on the CPU pods have only those of the image."
)
_INSTALLING = Cause("InstallingPackages", "Installing the packages.")
_NO_PODS = Cause("WaitingForPods", "The packages are installed when the group's pods run.")
_EARLIER_RELEASE = Cause(
    "EarlierRelease",
    "An earlier release has made the group's pods, and they cannot install packages. For new ones, "
    "suspend and resume the group.",
)


def apply_report(observed: Observation, status: GroupStatus, report: Report) -> GroupStatus:
    lock = report.packages.lock if report.packages else None
    # A report is untrusted, and this part of it outlives the pods.
    if lock is None or lock_refusal(lock) or len(lock.roles) > MAX_ROLES:
        return status
    if not status.spec_hash:  # Its pods are being replaced.
        return status
    stored = Packages(
        from_spec=list(lock.from_spec),
        added=list(lock.added),
        roles=[RolePackages(role=each.role[:63], pins=list(each.pins)) for each in lock.roles],
        spec_hash=status.spec_hash,
    )
    # An empty lock matters if the spec's first packages fail: the next coordinator starts with it.
    needed = lock.texts or observed.group.spec.packages
    return conditions.update(status, packages=stored if needed else None)


def stored_lock(status: GroupStatus) -> PackageLock:
    if (stored := status.packages) is None:
        return PackageLock(stale=True)
    return PackageLock(
        tuple(stored.from_spec),
        tuple(stored.added),
        tuple(RolePins(each.role, tuple(each.pins)) for each in stored.roles),
        stale=stored.spec_hash != status.spec_hash,
    )


def activity(observed: Observation) -> Cause | None:
    """Return the cause to show while a role cannot form before its pods have the packages."""
    report = observed.connection.report
    return _INSTALLING if report and report.packages and report.packages.waiting else None


def obstacle(observed: Observation) -> Cause | None:
    """Return the failure that keeps such a role waiting."""
    report = _current_report(observed)
    failed = report and report.waiting and report.obstacle
    return Cause(INSTALL_FAILED, plain(failed)) if failed else None


def with_condition(observed: Observation, status: GroupStatus) -> GroupStatus:
    """Set `PackagesInstalled`, on a group that has any."""
    kind, group = conditions.PACKAGES_INSTALLED, observed.group
    if not (group.spec.packages or status.packages):
        return conditions.without(status, kind)
    unchanged = status.condition(kind) and status.observed_generation == group.metadata.generation
    if unchanged and observed.connection.report is None:
        return status
    cause = _cause(observed, status)
    return conditions.put(status, kind, cause.reason == _INSTALLED.reason, cause, observed.now)


def _cause(observed: Observation, status: GroupStatus) -> Cause:
    report, current = observed.connection.report, _current_report(observed)
    if current and current.failure:
        return Cause(INSTALL_FAILED, plain(current.failure))
    if report and report.roles and report.packages is None:
        return _EARLIER_RELEASE
    stored, spec = status.packages, observed.group.spec
    if stored and (stored.from_spec, stored.spec_hash) == (spec.packages, names.spec_hash(spec)):
        return _INSTALLED_FOR_RANKS if spec.cpu_pods else _INSTALLED
    return _INSTALLING if report else _NO_PODS


def _current_report(observed: Observation) -> PackagesReport | None:
    """Return the report of the packages, unless it is about an earlier spec."""
    report = observed.connection.report
    found = report.packages if report else None
    return found if found and list(found.wanted) == observed.group.spec.packages else None
