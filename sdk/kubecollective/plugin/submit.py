"""`submit`: creates a job and the Secrets that hold its code, all of them or none.

The group comes first, so that it owns each Secret from the start and none can be left behind. It is
suspended until the last one is there, so that a `submit` which is killed leaves no pod waiting.
"""

from __future__ import annotations

import base64
import contextlib
import secrets
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from kubecollective.api import API_VERSION, GROUP, GROUP_LABEL, KIND, PLURAL
from kubecollective.client.cluster_resource import ClusterResource
from kubecollective.client.kube_client import ApiError, KubeClient
from kubecollective.errors import Error
from kubecollective.plugin.job_manifest import Job
from kubecollective_worker.contracts.submitted_code import KEY, PART_BYTES

#: On a group whose Secrets are not all there yet.
_UPLOADING = f"{GROUP}/uploading"
_API = f"apis/{API_VERSION}"


def create(kube: KubeClient, job: Job, archive: bytes) -> Any:
    """Create the job, and return it as the API server has stored it."""
    # The Secrets of a deleted job of this name may still be there.
    prefix = f"{job.name}-code-{secrets.token_hex(4)}"
    parts = {
        f"{prefix}-{index}": archive[start : start + PART_BYTES]
        for index, start in enumerate(range(0, len(archive), PART_BYTES))
    }
    with _undone_on_failure(kube, job.name, list(parts)):
        uid = _create_suspended(kube, job, list(parts))
        for name, part in parts.items():
            _create_secret(kube, name, part, job.name, uid)
        patch = {
            "metadata": {"uid": uid, "annotations": {_UPLOADING: None}},
            "spec": {"suspend": job.spec.suspend},
        }
        return kube.request("PATCH", kube.path(PLURAL, job.name, api=_API), body=patch)


class _NotCreated(Error):
    """The API server has refused the group, so there is nothing to undo."""


def _create_suspended(kube: KubeClient, job: Job, parts: Sequence[str]) -> str:
    """Create the group, and return its uid."""
    spec = job.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    group = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {
            "name": job.name,
            "labels": job.labels,
            "annotations": {**job.annotations, _UPLOADING: "true"},
        },
        "spec": spec | {"code": {"secrets": parts}, "suspend": True},
    }
    path = kube.path(PLURAL, api=_API)
    try:
        created = kube.request("POST", path, {"fieldValidation": "Strict"}, group)
    except ApiError as error:
        if error.status == 409:
            raise _NotCreated(_name_taken(kube, job.name)) from None
        if 'unknown field "spec.code"' in str(error):
            raise _NotCreated("the cluster's operator is too old for submit: upgrade it") from None
        if 400 <= error.status < 500:
            raise _NotCreated(str(error)) from None
        raise
    return str(created["metadata"]["uid"])


def _name_taken(kube: KubeClient, name: str) -> str:
    metadata = ClusterResource(kube, name).read().metadata
    if metadata.deletion_timestamp:
        return f"group {name} is still being deleted: wait for that, or choose another name"
    unfinished = ", from a submit that has not finished" * (_UPLOADING in metadata.annotations)
    return (
        f"group {name} already exists{unfinished}. Choose another name, or delete it with: "
        f"{_deletion(kube, name)}"
    )


def _create_secret(kube: KubeClient, name: str, part: bytes, group: str, uid: str) -> None:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": group, "uid": uid}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": {GROUP_LABEL: group}, "ownerReferences": [owner]},
        "type": f"{GROUP}/code",
        "immutable": True,
        "data": {KEY: base64.b64encode(part).decode()},
    }
    try:
        kube.request("POST", kube.path("secrets"), body=secret)
    except ApiError as error:
        raise Error(f"cannot store the code of {group} in a Secret: {error}") from None


@contextlib.contextmanager
def _undone_on_failure(kube: KubeClient, name: str, parts: Sequence[str]) -> Iterator[None]:
    """Delete the group after an error, Ctrl-C, SIGTERM or the loss of the terminal."""
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL
    }
    try:
        yield
    except _NotCreated:
        raise
    except BaseException:
        try:
            _delete_if_ours(kube, name, parts)
        except (ApiError, KeyboardInterrupt):
            hint = (
                f"If this has left a group {name} behind, delete it with: {_deletion(kube, name)}"
            )
            print(hint, file=sys.stderr)
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _delete_if_ours(kube: KubeClient, name: str, parts: Sequence[str]) -> None:
    """The answer to its creation may have been lost, so the names of its Secrets must tell."""
    path = kube.path(PLURAL, name, api=_API)
    try:
        group = kube.request("GET", path)
        if group["spec"].get("code") == {"secrets": parts}:
            kube.request("DELETE", path, body={"preconditions": {"uid": group["metadata"]["uid"]}})
    except ApiError as error:
        if error.status != 404:
            raise


def _deletion(kube: KubeClient, name: str) -> str:
    return f"kubectl delete cg {name} -n {kube.namespace}"
