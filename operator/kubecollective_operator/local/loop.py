"""The reconcile loop and the entry point of a local group's operator."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubecollective.api import WAKE_ANNOTATION, CollectiveGroup
from kubecollective.client.local_folder import GroupFolder
from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.local import environment
from kubecollective_operator.local.cluster import HostCluster
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import (
    ConnectionState,
    Observation,
    ObservedPod,
    coordinator_address,
    live_head,
)
from kubecollective_operator.model.timestamps import timestamp
from kubecollective_operator.observe.coordinators import CoordinatorConnections
from kubecollective_operator.plan import actions, plan

#: How often the calling process, the folder and the containers are checked.
_POLL_SECONDS = 0.1


class LocalOperator:
    def __init__(self, folder: GroupFolder, caller_pid: int, gpus: Sequence[str]) -> None:
        self._folder, self._caller_pid, self._gpus = folder, caller_pid, gpus
        self._group = CollectiveGroup.model_validate_json(folder.document.read_bytes())
        self._key = GroupKey(self._group.metadata.namespace, self._group.metadata.name)
        self._token = folder.token.read_text()
        self._secret = names.secret_name(self._key.name, self._token)
        self._changed = asyncio.Event()
        self._coordinators = CoordinatorConnections(
            lambda _: self._changed.set(), check_leader=lambda: None
        )
        self._cluster: HostCluster | None = None
        self._finished = False

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        environment.install_runtime(self._folder.runtime)
        self._update_metadata(finalizers=[names.FINALIZER])
        try:
            while not self._finished:
                self._changed.clear()
                planned = plan(self._observe())
                self._store(self._group.model_copy(update={"status": planned.status}))
                for action in planned.actions:
                    await self._apply(action)
                await self._wait(planned.requeue_after)
        finally:
            await self._coordinators.close()
            if self._cluster:
                await self._cluster.stop()

    def _observe(self) -> Observation:
        pods = self._cluster.observe_pods() if self._cluster else ()
        if head := live_head(pods):
            connection = self._coordinators.state(self._key, coordinator_address(head), self._token)
            pods = tuple(_probed(pod, connection) if pod is head else pod for pod in pods)
        else:
            self._coordinators.disconnect(self._key)
            connection = ConnectionState()
        return Observation(
            now=time.time(),
            group=self._group,
            secret=self._secret,
            cluster=self._cluster.observed if self._cluster else None,
            pods=pods,
            connection=connection,
        )

    async def _apply(self, action: actions.Action) -> None:
        """Apply one action. Those that only a Kubernetes cluster needs are ignored."""
        match action:
            case actions.SendDesiredState(desired):
                self._coordinators.send_desired_state(self._key, desired)
                return
            case actions.SaveLog(epoch):  # The caller has had all of the output already.
                self._coordinators.save_log(self._key, epoch, lambda _: asyncio.sleep(0, False))
                return
            case actions.CreateCluster():
                self._cluster = HostCluster(self._group, self._folder, self._secret, self._gpus)
            case actions.DeleteCluster() if self._cluster:
                await self._cluster.stop()
                self._cluster = None
            case actions.RemovePod(pod) | actions.DeletePod(pod) if self._cluster:
                await self._cluster.replace(pod.uid)
            case actions.RemoveFinalizer():
                self._finished = True
            case _:
                return
        self._changed.set()

    async def _wait(self, seconds: float | None) -> None:
        start = time.monotonic()
        while not self._changed.is_set() and (
            seconds is None or time.monotonic() - start < seconds
        ):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)
            self._poll()

    def _poll(self) -> None:
        # Check the parent's pid, because a pipe would stay open in a process that the caller
        # forked.
        if os.getppid() != self._caller_pid or self._folder.deletion.exists():
            self._delete()
        if self._folder.wake.exists():
            self._update_metadata(annotations={WAKE_ANNOTATION: self._folder.wake.read_text()})
        if self._cluster and self._cluster.sync():
            self._changed.set()

    def _on_signal(self) -> None:
        """Start a graceful teardown. A signal during a teardown ends the group at once."""
        self._finished = bool(
            self._group.metadata.deletion_timestamp or self._folder.deletion.exists()
        )
        self._delete()
        self._changed.set()

    def _delete(self) -> None:
        if not self._group.metadata.deletion_timestamp:
            self._update_metadata(deletion_timestamp=timestamp(time.time()))

    def _update_metadata(self, **fields: Any) -> None:
        metadata = self._group.metadata.model_copy(update=fields)
        self._store(self._group.model_copy(update={"metadata": metadata}))

    def _store(self, group: CollectiveGroup) -> None:
        if group != self._group:
            self._group = group
            self._folder.store(group)
            self._changed.set()


def _probed(head: ObservedPod, connection: ConnectionState) -> ObservedPod:
    """Mark a head that does not answer as not ready: on one host, no network can be at fault."""
    if not connection.error:
        return head
    containers = tuple(replace(container, unready=True) for container in head.containers)
    return replace(head, unready_since=connection.error_since, containers=containers)


def main() -> None:
    """Run the operator. Its arguments are the group's folder, the caller's pid, and the GPUs."""
    path, caller_pid, *gpus = sys.argv[1:]
    folder = GroupFolder(Path(path))

    async def run() -> None:
        await LocalOperator(folder, int(caller_pid), gpus).run()

    try:
        asyncio.run(run())
    finally:
        folder.remove()
