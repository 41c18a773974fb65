"""Fits a spec to this host: what the host must have, its GPUs, and the fields that it ignores."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from typing import Any

from kubecollective.api import GroupSpec, InvalidSpec
from kubecollective.errors import Error

#: Fields that choose an image, a node or a pod's make-up, or that only an edit could undo.
_IGNORED = {
    "group": ("image", "head", "topologyKeys", "suspend"),
    "role": ("nodeSelector", "tolerations", "resources", "template"),
    "gpu": ("product", "resourceName"),
}


def check_installed() -> None:
    if sys.platform != "linux":
        raise Error(f"a local group needs Linux, and this is {sys.platform}")
    if missing := [m for m in ("ray", "aiohttp", "torch") if importlib.util.find_spec(m) is None]:
        raise Error(
            f"a local group needs {', '.join(missing)} in this Python: in a checkout, run "
            "`pip install '.[worker]'`"
        )


def without_cluster_fields(spec: GroupSpec) -> tuple[GroupSpec, list[str]]:
    """The spec without the fields that mean nothing on a host, and the paths of those."""
    data = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    ignored = _remove(data, "group", "spec") + _remove_references(data, "spec")
    for index, role in enumerate(data["workers"]):
        where = f"spec.workers[{index}]"
        ignored += _remove(role, "role", where) + _remove_references(role, where)
        ignored += _remove(role.get("gpu", {}), "gpu", f"{where}.gpu")
    return GroupSpec.model_validate(data), ignored


def gpus_for(spec: GroupSpec) -> list[str]:
    """As many of the host's GPUs as the spec needs, as CUDA_VISIBLE_DEVICES names them."""
    needed = sum(role.replicas * role.gpu_count for role in spec.workers)
    found = _visible_gpus() if needed else []
    if len(found) < needed:
        raise Error(
            f"the spec needs {needed} GPU{'s' * (needed > 1)}, and this host shows {len(found)}: "
            "lower replicas or gpu.count, remove gpu to run on CPUs, or check CUDA_VISIBLE_DEVICES"
        )
    return found[:needed]


def _visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in chosen.split(","))
        return [name for name in names if name.isdigit() or name.startswith(("GPU-", "MIG-"))]
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout
    count = sum(line.startswith(b"GPU ") for line in listed.splitlines())
    return [str(index) for index in range(count)]


def _remove(data: dict[str, Any], kind: str, where: str) -> list[str]:
    return [f"{where}.{field}" for field in _IGNORED[kind] if data.pop(field, None) is not None]


def _remove_references(data: dict[str, Any], where: str) -> list[str]:
    """A variable that refers to a Secret or a pod keeps the value that it has in this process."""
    variables = list(enumerate(data.get("env", ())))
    for index, variable in variables:  # On a cluster, the API server checks this.
        name, value = variable.get("name"), variable.get("value", "")
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise InvalidSpec(f"{where}.env[{index}].name: must be the name of a variable")
        if not isinstance(value, str) or "\0" in value:
            raise InvalidSpec(f"{where}.env[{index}].value: must be text: put it in quotes")
        if unknown := variable.keys() - {"name", "value", "valueFrom"}:
            raise InvalidSpec(f"{where}.env[{index}].{min(unknown)}: unknown field")
    data["env"] = [variable for _, variable in variables if "valueFrom" not in variable]
    return [f"{where}.env[{index}].valueFrom" for index, v in variables if "valueFrom" in v]
