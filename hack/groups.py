"""Apply a CollectiveGroup and follow it, as the tests, the benchmarks and the demo do."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hack.cluster import Cluster
from kubecollective.api import (
    API_VERSION,
    GROUP_LABEL,
    KIND,
    CollectiveGroup,
    GroupStatus,
    Metadata,
)

Json = dict[str, Any]

#: The query of a watch. Without a timeout, the API server would end it after 30 to 60 minutes.
#: Without version 0, it fails with 504 if its cache has not caught up with etcd in 3 s.
WATCH = f"watch=1&resourceVersion=0&timeoutSeconds={7 * 24 * 3600}"


@dataclass(frozen=True)
class ObservedVersion:
    """One version of the object, and when the watch delivered it."""

    received_at: float
    group: CollectiveGroup
    deleted: bool


def manifest(name: str, spec: Json, **metadata: Any) -> str:
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name, **metadata}}
    return json.dumps(body | {"spec": spec})


def on_each_node(role: Json) -> Json:
    """The role, with at most one of its pods on a node."""
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"ray.io/node-type": "worker"}},
        "matchLabelKeys": [GROUP_LABEL, "kubecollective.io/role"],
    }
    rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    template = role.get("template", {})
    return role | {"template": template | {"spec": template.get("spec", {}) | {"affinity": rule}}}


class AppliedGroup:
    """A group on a cluster. It keeps every version of the object, so that no status is missed."""

    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        self.cluster, self.namespace, self.name = cluster, namespace, name
        self.history: list[ObservedVersion] = []
        self._changed = threading.Condition()
        path = f"/apis/{API_VERSION}/namespaces/{namespace}/collectivegroups"
        self._watch = subprocess.Popen(
            ["kubectl", "get", "--raw", f"{path}?{WATCH}&fieldSelector=metadata.name%3D{name}"],
            env={**os.environ, **cluster.environment},
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._record, daemon=True).start()

    def close(self) -> None:
        self._watch.kill()
        self._watch.wait()

    def kubectl(self, *args: str, input: str | None = None, check: bool = True) -> str:
        return self.cluster.kubectl(f"-n={self.namespace}", *args, input=input, check=check)

    def apply(self, spec: Json, **metadata: Any) -> None:
        """Apply the spec, and wait until the watch has seen it."""
        applied = self.kubectl(
            "apply", "-f=-", "-o=json", input=manifest(self.name, spec, **metadata)
        )
        self._catch_up(json.loads(applied))

    def patch(self, spec: Json) -> None:
        patch = json.dumps({"spec": spec})
        patched = self.kubectl("patch", "cg", self.name, "--type=merge", "-o=json", "-p", patch)
        self._catch_up(json.loads(patched))

    def delete(self, *options: str) -> None:
        self.kubectl("delete", "cg", self.name, "--wait=false", "--ignore-not-found", *options)

    @property
    def status(self) -> GroupStatus:
        return self.history[-1].group.status

    def wait(
        self,
        condition: Callable[[GroupStatus], object],
        what: str,
        timeout: float = 150,
        since: int | None = None,
    ) -> GroupStatus:
        """The first status of the present spec that meets the condition, from `since` in the
        history on, or else from the latest one on."""

        def met(seen: ObservedVersion) -> bool:
            status = seen.group.status
            current = status.observed_generation == seen.group.metadata.generation
            return current and bool(condition(status))

        return self.wait_for_version(met, what, timeout, since).group.status

    def wait_ready(self, after_epoch: int = 0, timeout: float = 150) -> GroupStatus:
        status = self.wait(
            lambda s: s.phase == "Failed" or (s.phase == "Ready" and s.epoch > after_epoch),
            f"Ready after epoch {after_epoch}",
            timeout,
        )
        if status.phase == "Failed":
            raise RuntimeError(f"{self.name} has failed: {status.last_failure}")
        return status

    def wait_gone(self, timeout: float = 90) -> ObservedVersion:
        return self.wait_for_version(lambda seen: seen.deleted, "the deletion", timeout)

    def wait_for_version(
        self,
        met: Callable[[ObservedVersion], bool],
        what: str,
        timeout: float,
        since: int | None = None,
    ) -> ObservedVersion:
        with self._changed:
            start = max(0, len(self.history) - 1) if since is None else since
            found = self._changed.wait_for(
                lambda: next(filter(met, self.history[start:]), None), timeout
            )
        if found is None:
            raise TimeoutError(f"Waited {timeout:g} s for {what}.\n{self._describe()}")
        return found

    def pods(self, kind: str = "") -> list[Json]:
        """Its pods, or only those of the kind "head" or "worker"."""
        selector = f"{GROUP_LABEL}={self.name}" + (f",ray.io/node-type={kind}" if kind else "")
        return list(json.loads(self.kubectl("get", "pods", "-l", selector, "-o=json"))["items"])

    def events(self) -> list[Json]:
        selector = f"involvedObject.kind={KIND},involvedObject.name={self.name}"
        listed = self.kubectl("get", "events", "--field-selector", selector, "-o=json")
        return sorted(
            json.loads(listed)["items"], key=lambda event: int(event["metadata"]["resourceVersion"])
        )

    def exec(self, pod: str, *argv: str, container: str = "worker", check: bool = True) -> str:
        return self.kubectl("exec", pod, "-c", container, "--", *argv, check=check)

    def _catch_up(self, stored: Json) -> None:
        wanted = Metadata.model_validate(stored["metadata"])

        def caught_up(seen: ObservedVersion) -> bool:
            metadata = seen.group.metadata
            return metadata.uid == wanted.uid and metadata.generation >= wanted.generation

        self.wait_for_version(caught_up, "the watch", 30)

    def _record(self) -> None:
        assert self._watch.stdout
        with self._watch.stdout as lines:
            for line in lines:
                event = json.loads(line)
                group = CollectiveGroup.model_validate(event["object"])
                with self._changed:
                    self.history.append(
                        ObservedVersion(time.time(), group, event["type"] == "DELETED")
                    )
                    self._changed.notify_all()

    def _describe(self) -> str:
        selector = f"{GROUP_LABEL}={self.name}"
        return "\n".join(
            [
                self.status.model_dump_json(exclude_none=True) if self.history else "No object.",
                self.kubectl("get", "pods", "-l", selector, "-o=wide", check=False),
                self.kubectl(
                    "logs",
                    "-l",
                    f"{selector},ray.io/node-type=head",
                    "-c=coordinator",
                    "--tail=40",
                    check=False,
                ),
            ]
        )


@contextmanager
def applied(
    cluster: Cluster, namespace: str, name: str, spec: Json, **metadata: Any
) -> Iterator[AppliedGroup]:
    """Apply a group, and on leaving ask for its deletion, without waiting for it."""
    group = AppliedGroup(cluster, namespace, name)
    try:
        group.apply(spec, **metadata)
        yield group
    finally:
        group.delete()
        group.close()
