"""Decides which replica acts, with a Lease.

No two clocks are ever compared. A candidate takes a Lease that it has itself seen unchanged for
the Lease's whole duration. The leader may act for two thirds of that duration, counted from before
it sent its latest renewal. It checks that just before each write, so a leader that was frozen does
nothing when it wakes, although it has not yet heard of its successor.

The Kubernetes client's own election goes on leading after its Lease has ended.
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
    pass


class Election:
    def __init__(self, api: api_server.ApiServer, settings: Settings) -> None:
        # With the pod's name, a restarted container takes its own Lease up again at once.
        self._api, self._identity = api, settings.identity or socket.gethostname()
        self._namespace, self._name = settings.namespace, settings.lease
        self._duration = settings.lease_seconds
        self._period = self._duration * 2 / 15
        self._leads_until = -math.inf
        self._seen_version, self._expires = "", -math.inf
        #: Why the latest attempt on the Lease failed, or nothing if it did not.
        self.trouble = "the API server has not been asked yet"
        metrics.LEADER.set_function(lambda: self.is_leader)

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._leads_until

    def fence(self) -> None:
        if not self.is_leader:
            raise NotLeader("this replica no longer holds the Lease")

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` for as long as this replica leads, each time that it does."""
        campaign = asyncio.create_task(self._campaign())
        try:
            while not campaign.done():
                if self.is_leader:
                    await self._serve_term(lead)
                await asyncio.wait([campaign], timeout=self._period / 8)
            campaign.result()
        finally:
            campaign.cancel()
            await asyncio.wait([campaign])
            await self._resign()

    async def _serve_term(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        _log.info("%s leads", self._identity)
        term = asyncio.create_task(lead())
        try:
            while self.is_leader:
                await asyncio.wait([term], timeout=self._leads_until - time.monotonic())
                if term.done():
                    return term.result()
            _log.warning("%s could not renew the Lease in time, and stands by", self._identity)
        finally:
            term.cancel()
            await asyncio.wait([term])
        return None

    async def _campaign(self) -> None:
        while True:
            try:
                await self._claim()
            except _ERRORS as error:
                if not self.trouble.startswith("cannot"):
                    _log.warning("Cannot use the Lease %s: %s", self._name, error)
                self.trouble = f"cannot use the Lease: {error}"
            else:
                self.trouble = ""
            left = self._expires - time.monotonic()
            await asyncio.sleep(left if 0 < left < self._period else self._period)

    async def _claim(self) -> None:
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
        # The holder of a Lease that was deleted goes on until its time is up.
        if (holder or not lease) and holder != self._identity and now < self._expires:
            return

        moment = timestamp(time.time(), "microseconds")
        ours = {"renewTime": moment, "leaseDurationSeconds": self._duration}
        if holder != self._identity:
            ours |= {"holderIdentity": self._identity, "acquireTime": moment}
            ours["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        if await self._store(lease, spec | ours):
            self._leads_until, self._expires = now + self._duration * 2 / 3, -math.inf

    async def _resign(self) -> None:
        """Spare the next leader the wait. Nothing acts here any more."""
        self._leads_until = -math.inf
        with contextlib.suppress(*_ERRORS):
            lease = await self._api.get(api_server.LEASES, self._namespace, self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._store(lease, lease["spec"] | {"holderIdentity": ""})

    async def _store(self, lease: api_server.Json | None, spec: api_server.Json) -> bool:
        """False if another replica was quicker."""
        if lease is None:
            metadata = {"name": self._name, "namespace": self._namespace}
            return await self._api.create(api_server.LEASES, {"metadata": metadata, "spec": spec})
        try:
            await self._api.update(api_server.LEASES, lease | {"spec": spec})
        except api_server.ApiStatusError as error:
            if error.status != api_server.CONFLICT:
                raise
            return False
        return True
