"""What a pod needs to get the folder that `kubectl collective submit` sent."""

from __future__ import annotations

from kubecollective.api import Code
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Json
from kubecollective_worker.contracts.submitted_code import KEY, VARIABLE, part_name

_VOLUME = "kubecollective-code"
_MOUNT = "/kubecollective-code"


def template(code: Code | None) -> Json:
    """Return the part of a pod template that mounts the Secrets. `pod/entry.py` unpacks them."""
    if code is None:
        return {}
    sources = [
        {"secret": {"name": secret, "items": [{"key": KEY, "path": part_name(index)}]}}
        for index, secret in enumerate(code.secrets)
    ]
    worker = {
        "name": names.WORKER_CONTAINER,
        "env": [{"name": VARIABLE, "value": _MOUNT}],
        "volumeMounts": [{"name": _VOLUME, "mountPath": _MOUNT, "readOnly": True}],
    }
    volume = {"name": _VOLUME, "projected": {"sources": sources}}
    return {"spec": {"containers": [worker], "volumes": [volume]}}
