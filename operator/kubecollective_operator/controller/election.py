"""Leader election with a Lease: decides which replica reconciles.

No two clocks are ever compared. A candidate takes a Lease that it has itself seen unchanged for the
Lease's whole duration. The leader may act for two thirds of that duration, counted from before it
sent its latest renewal. It checks that just before each write, so a leader that was frozen writes
nothing when it resumes, even before it learns of the new leader.

The Kubernetes client's own election is not used, because it keeps leading after its Lease has
expired.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from kubecollective_operator.kube import api_server
from kubecollective_operator.model.settings import Settings
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.telemetry import metrics

_log = logging.getLogger(__name__)
_ERRORS = (api_server.ApiStatusError, api_server.ApiUnavailable)


class NotLeader(Exception):
    """A write was not sent, because this replica is no longer the leader."""


class LeaderElection:
    def __init__(self, api: api_server.ApiServer, settings: Settings) -> None:
        # The identity is the pod's name, so a restarted container regains its Lease at once.
        self._api, self._identity = api, settings.identity or socket.gethostname()
        self._namespace, self._name = settings.namespace, settings.lease
        self._duration = settings.lease_seconds
        self._retry_period = self._duration * 2 / 15
        self._leads_until = -math.inf
        self._seen_version, self._expires = "", -math.inf
        #: Why the latest request for the Lease failed, or "" if it succeeded.
        self.error = "the API server has not been asked yet"
        metrics.LEADER.set_function(lambda: self.is_leader)

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._leads_until

    def check_leader(self) -> None:
        """Raise `NotLeader` unless this replica may still write."""
        if not self.is_leader:
            raise NotLeader("this replica no longer holds the Lease")

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` each time this replica becomes the leader, and cancel it when that ends."""
        renewing = asyncio.create_task(self._renew_loop())
        try:
            while not renewing.done():
                if self.is_leader:
                    await self._run_as_leader(lead)
                await asyncio.wait([renewing], timeout=self._retry_period / 8)
            renewing.result()
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            await self._release()

    async def _run_as_leader(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        _log.info("%s is the leader", self._identity)
        leading = asyncio.create_task(lead())
        try:
            while self.is_leader:
                await asyncio.wait([leading], timeout=self._leads_until - time.monotonic())
                if leading.done():
                    return leading.result()
            _log.warning("%s could not renew the Lease in time, and stands by", self._identity)
        finally:
            leading.cancel()
            await asyncio.wait([leading])
        return None

    async def _renew_loop(self) -> None:
        while True:
            try:
                await self._acquire_or_renew()
            except _ERRORS as error:
                if not self.error.startswith("cannot"):
                    _log.warning("Cannot use the Lease %s: %s", self._name, error)
                self.error = f"cannot use the Lease: {error}"
            else:
                self.error = ""
            left = self._expires - time.monotonic()
            await asyncio.sleep(left if 0 < left < self._retry_period else self._retry_period)

    async def _acquire_or_renew(self) -> None:
        """Renew the Lease, or take it if it is free."""
        lease = await self._api.get(api_server.LEASES, self._namespace, self._name)
        now = time.monotonic()
        spec = lease["spec"] if lease else {}
        holder = spec.get("holderIdentity", "")
        if lease and (version := lease["metadata"]["resourceVersion"]) != self._seen_version:
            duration = spec.get("leaseDurationSeconds", self._duration)
            self._seen_version, self._expires = version, now + duration
        if lease and holder not in ("", self._identity):
            self._leads_until = -math.inf
        # If the Lease was deleted, its holder still leads until it would have expired.
        if (holder or not lease) and holder != self._identity and now < self._expires:
            return

        renew_time = timestamp(time.time(), "microseconds")
        changes = {"renewTime": renew_time, "leaseDurationSeconds": self._duration}
        if holder != self._identity:
            changes |= {"holderIdentity": self._identity, "acquireTime": renew_time}
            changes["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        if await self._write(lease, spec | changes):
            self._leads_until, self._expires = now + self._duration * 2 / 3, -math.inf

    async def _release(self) -> None:
        """Release the Lease, so the next leader need not wait. All work has stopped by now."""
        self._leads_until = -math.inf
        with contextlib.suppress(*_ERRORS):
            lease = await self._api.get(api_server.LEASES, self._namespace, self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._write(lease, lease["spec"] | {"holderIdentity": ""})

    async def _write(self, lease: api_server.Json | None, spec: api_server.Json) -> bool:
        """Create or update the Lease. Returns False if another replica wrote it first."""
        if lease is None:
            metadata = {"name": self._name, "namespace": self._namespace}
            new = {"metadata": metadata, "spec": spec}
            return await self._api.create(api_server.LEASES, new) is not None
        try:
            await self._api.update(api_server.LEASES, lease | {"spec": spec})
        except api_server.ApiStatusError as error:
            if error.status != api_server.CONFLICT:
                raise
            return False
        return True
