"""Builds the environment variables and the folders of a local pod's containers."""

from __future__ import annotations

import os
import re
import shlex
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import kubecollective
import kubecollective_worker
from kubecollective.local_group.host import RESERVED_VARIABLES
from kubecollective_operator.model import names
from kubecollective_operator.model.observation import Json
from kubecollective_worker.host import rundir
from kubecollective_worker.host.devices import visible_devices

HOST = "127.0.0.1"

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class Ports:
    gcs: int
    coordinator: int


@dataclass(frozen=True)
class HostPodSettings:
    """The identity, folders, ports and GPUs of one local pod."""

    uid: str
    #: The folder for its temporary files, including Ray's.
    home: Path
    runtime: Path
    ports: Ports
    gpus: Sequence[str]
    token: str


def install_runtime(runtime: Path) -> None:
    """Fill the runtime folder with links to our packages, and scripts for `python` and `ray`.

    No other package is linked, because a pod puts this folder first on its PYTHONPATH.
    """
    (runtime / "bin").mkdir(parents=True)
    for package in (kubecollective, kubecollective_worker):
        (runtime / package.__name__).symlink_to(package.__path__[0])
    # Scripts, because Python that is started through a symlink would not find its virtualenv.
    for name, arguments in {"python": "", "python3": "", "ray": "-m ray.scripts.scripts"}.items():
        script = runtime / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        script.chmod(0o700)


def make_home(home: Path) -> None:
    (home / "tmp").mkdir(parents=True)
    # Ray's dashboard, should one start, asks no cloud metadata address if it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def variables(container: Json, pod: HostPodSettings) -> dict[str, str]:
    """Return a container's environment.

    Later ones win: the caller's variables, defaults, the pod spec's, and those that must be set for
    this host.
    """
    inherited = {
        name: value for name, value in os.environ.items() if name not in RESERVED_VARIABLES
    }
    defaults = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with the head's HOME
        "TMPDIR": str(pod.home / "tmp"),
        "TORCH_FR_DUMP_TEMP_FILE": str(pod.home / "tmp" / "flight-recorder-"),
    }
    overrides = {
        rundir.VARIABLE: str(pod.home / "run"),
        "CUDA_VISIBLE_DEVICES": visible_devices(",".join(pod.gpus), 0),
        "KUBECOLLECTIVE_GPUS": "0",  # The pod has no allotment to look up: the line above is it.
        "KUBECOLLECTIVE_COORDINATOR": f"{HOST}:{pod.ports.coordinator}",
        "KUBECOLLECTIVE_POD_UID": pod.uid,
        "KUBECOLLECTIVE_LOCAL_FOLDER": str(pod.home.parent),  # for the hint at a breakpoint
        "RAY_AUTH_TOKEN": pod.token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: use loopback, on Linux too
        # Without this pipe the dashboard agent of `loopback_ray` exits, and then the raylet does.
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the whole project.
        "RAY_TMPDIR": str(pod.home),
    }
    address = {"RAY_ADDRESS": f"{HOST}:{pod.ports.gcs}"}
    overrides |= {
        names.HEAD_CONTAINER: {"HOME": str(pod.home)},
        names.COORDINATOR_CONTAINER: address
        | {"KUBECOLLECTIVE_HOST": HOST, "KUBECOLLECTIVE_PORT": str(pod.ports.coordinator)},
        names.WORKER_CONTAINER: address,
    }[container["name"]]
    merged = inherited | defaults | _from_pod_spec(container["env"]) | overrides
    return merged | {"PATH": os.pathsep.join([str(pod.runtime / "bin"), merged["PATH"]])}


def _from_pod_spec(entries: Sequence[Json]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        if "valueFrom" not in entry:
            values[entry["name"]] = _expand(entry.get("value", ""), values)
    return values


def _expand(text: str, earlier: Mapping[str, str]) -> str:
    """Expand `$(NAME)` to an earlier variable, if there is one, and `$$` to `$`, as a kubelet
    does."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else earlier.get(m[1], m[0]), text)
