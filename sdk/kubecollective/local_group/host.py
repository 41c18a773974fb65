"""Adapts a spec to this host: checks dependencies, allocates GPUs, and drops pod-only fields."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from kubecollective.api import GroupSpec, InvalidSpec, validate_spec
from kubecollective.client import local_folder
from kubecollective.errors import Error
from kubecollective_worker import backends

#: Variables that a local group sets itself. Another value would point its processes at another
#: group, other GPUs, or a network interface other than loopback.
RESERVED_VARIABLES = frozenset(
    {
        local_folder.FOLDER_VARIABLE,
        "CUDA_VISIBLE_DEVICES",
        "RAY_ADDRESS",
        "RAY_REDIS_ADDRESS",
        "RAY_RUNTIME_ENV_HOOK",
        "RAY_TMPDIR",
        *(backend.interface_variable[0] for backend in backends.ALL if backend.interface_variable),
    }
)
#: Fields that configure an image, a node or a pod. Also `suspend`, because a local group's spec
#: cannot be edited to resume it.
_IGNORED_FIELDS = {
    "group": ("image", "imagePullSecrets", "envFrom", "code", "head", "topologyKeys", "suspend"),
    "recovery": ("avoidNodeAfterFailures",),
    "role": ("nodeSelector", "tolerations", "resources", "envFrom", "template"),
    "gpu": ("product", "resourceName", "claimTemplate"),
}
_REQUIRED_MODULES = ("ray", "torch", "aiohttp", "prometheus_client")


def check_installed() -> None:
    if sys.platform != "linux":
        raise Error(f"a local group needs Linux, and this is {sys.platform}")
    if missing := [name for name in _REQUIRED_MODULES if importlib.util.find_spec(name) is None]:
        raise Error(
            f"a local group needs {', '.join(missing)} in this Python: in a checkout, run "
            "`pip install '.[worker]'`"
        )


def adapt_spec(spec: GroupSpec) -> tuple[GroupSpec, str]:
    """Return the spec without the fields that a local group ignores, and a warning that lists
    them."""
    data = spec.scaled().model_dump(mode="json", by_alias=True, exclude_defaults=True)
    ignored = _remove_ignored(data, "group", "spec") + _adapt_env(data, "spec")
    ignored += _remove_ignored(data.get("recovery", {}), "recovery", "spec.recovery")
    for index, role in enumerate(data["workers"]):
        where = f"spec.workers[{index}]"
        ignored += _remove_ignored(role, "role", where) + _adapt_env(role, where)
        ignored += _remove_ignored(role.get("gpu", {}), "gpu", f"{where}.gpu")
    if cpu_pods := data.get("cpuPods"):
        ignored += _remove_ignored(cpu_pods, "role", "spec.cpuPods")
        ignored += _adapt_env(cpu_pods, "spec.cpuPods")
    warning = f"These fields mean nothing on this host, and are ignored: {', '.join(ignored)}"
    return validate_spec(data), warning if ignored else ""


def allocate_gpus(spec: GroupSpec, taken: Sequence[str] = ()) -> list[str]:
    """Return as many free GPUs as the spec needs, named as in CUDA_VISIBLE_DEVICES."""
    needed = sum(role.pod_count * role.gpu_count for role in spec.workers)
    visible = _visible_gpus() if needed else []
    free = [gpu for gpu in visible if gpu not in taken]
    if len(free) < needed:
        used = len(visible) - len(free)
        others = f", of which this process's other local groups have {used}" if used else ""
        raise Error(
            f"the spec needs {needed} GPU{'s' * (needed > 1)}, and this host shows {len(visible)}"
            f"{others}: lower replicas or gpu.count, remove gpu to run on CPUs, or check "
            "CUDA_VISIBLE_DEVICES"
        )
    return free[:needed]


def installed_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout
    return sum(line.startswith(b"GPU ") for line in listed.splitlines())


def _visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(installed_gpus())]
    names = (name.strip() for name in chosen.split(","))
    return [name for name in names if name.isdigit() or name.startswith(("GPU-", "MIG-"))]


def _remove_ignored(data: dict[str, Any], kind: str, where: str) -> list[str]:
    return [
        f"{where}.{field}" for field in _IGNORED_FIELDS[kind] if data.pop(field, None) is not None
    ]


def _adapt_env(data: dict[str, Any], where: str) -> list[str]:
    """Rewrite `data["env"]` for this host, and return the paths of what is ignored.

    A variable with `valueFrom` gets the value that it has in this process.
    """
    given, data["env"], ignored = data.get("env", ()), [], []
    for index, variable in enumerate(given):
        path = f"{where}.env[{index}]"
        name = _checked_name(variable, path)
        if name in RESERVED_VARIABLES:
            ignored.append(f"{path} ({name})")
        elif "valueFrom" not in variable:
            data["env"].append(variable)
        else:
            ignored.append(f"{path}.valueFrom")
            if name in os.environ:
                data["env"].append({"name": name, "value": os.environ[name].replace("$", "$$")})
    return ignored


def _checked_name(variable: dict[str, Any], path: str) -> str:
    """Validate an `env` entry, as the API server does on a cluster, and return its name."""
    name, value = variable.get("name"), variable.get("value", "")
    if not isinstance(name, str) or not name or "=" in name or "\0" in name:
        raise InvalidSpec(f"{path}.name: must be the name of a variable")
    if not isinstance(value, str) or "\0" in value:
        raise InvalidSpec(f"{path}.value: must be text: put it in quotes")
    if unknown := variable.keys() - {"name", "value", "valueFrom"}:
        raise InvalidSpec(f"{path}.{min(unknown)}: unknown field")
    return name
