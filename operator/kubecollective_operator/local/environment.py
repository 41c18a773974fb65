"""The environment of a local container: the caller's, then the pod spec's, then this host's own."""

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

HOST = "127.0.0.1"

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class Ports:
    gcs: int
    coordinator: int


@dataclass(frozen=True)
class Place:
    """What one pod has on this host."""

    uid: str
    #: Holds its temporary files, Ray's among them.
    home: Path
    runtime: Path
    ports: Ports
    gpus: Sequence[str]
    token: str


def install_runtime(runtime: Path) -> None:
    """Link our packages alone, because a pod puts their folder first on its PYTHONPATH."""
    (runtime / "bin").mkdir(parents=True)
    for package in (kubecollective, kubecollective_worker):
        (runtime / package.__name__).symlink_to(package.__path__[0])
    # A link would lead out of a virtualenv.
    for name, arguments in {"python": "", "python3": "", "ray": "-m ray.scripts.scripts"}.items():
        script = runtime / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        script.chmod(0o700)


def make_home(home: Path) -> None:
    (home / "tmp").mkdir(parents=True)
    # A Ray head that finds this file in its home asks no cloud's metadata address.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def variables(container: Json, place: Place) -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if name not in RESERVED_VARIABLES
    }
    defaults = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with the head's HOME
        "TMPDIR": str(place.home / "tmp"),
        "TORCH_FR_DUMP_TEMP_FILE": str(place.home / "tmp" / "flight-recorder-"),
    }
    own = {
        rundir.VARIABLE: str(place.home / "run"),
        "CUDA_VISIBLE_DEVICES": ",".join(place.gpus),
        "KUBECOLLECTIVE_COORDINATOR": f"{HOST}:{place.ports.coordinator}",
        "KUBECOLLECTIVE_POD_UID": place.uid,
        "RAY_AUTH_TOKEN": place.token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: use loopback, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the whole project.
        "RAY_TMPDIR": str(place.home),
    }
    address = {"RAY_ADDRESS": f"{HOST}:{place.ports.gcs}"}
    own |= {
        names.HEAD_CONTAINER: {"HOME": str(place.home), "DASHBOARD_METRIC_PORT": "0"},
        names.COORDINATOR_CONTAINER: address
        | {"KUBECOLLECTIVE_HOST": HOST, "KUBECOLLECTIVE_PORT": str(place.ports.coordinator)},
        names.WORKER_CONTAINER: address,
    }[container["name"]]
    found = inherited | defaults | _declared(container["env"]) | own
    return found | {"PATH": os.pathsep.join([str(place.runtime / "bin"), found["PATH"]])}


def _declared(entries: Sequence[Json]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        if "valueFrom" not in entry:
            values[entry["name"]] = _expand(entry.get("value", ""), values)
    return values


def _expand(text: str, earlier: Mapping[str, str]) -> str:
    """As a kubelet does: `$(NAME)` is an earlier variable if there is one, and `$$` is `$`."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else earlier.get(m[1], m[0]), text)
