"""Where a pod keeps the packages that were installed on top of its image.

Each set of pins has a folder of its own, which never changes once it has its name. A symbolic link
says which one is in force. A process goes on with the folder that it has read from that link, so
it never mixes the files of two versions.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubecollective_worker.host import rundir

#: In a command's environment, the folder that it was started with.
VARIABLE = "KUBECOLLECTIVE_PACKAGES"


def root() -> Path:
    return rundir.path() / "packages"


def link() -> Path:
    return root() / "current"


def of_pins(pins: Sequence[str]) -> Path:
    return root() / hashlib.sha256("\n".join(sorted(pins)).encode()).hexdigest()[:16]


def behind(path: Path) -> Path | None:
    """The folder that the link leads to, or None while the pod has only its image's packages."""
    try:
        return path.readlink()
    except FileNotFoundError:
        return None


def switch_to(folder: Path | None) -> None:
    if folder is None:
        link().unlink(missing_ok=True)
        return
    new = link().with_name("next")
    new.unlink(missing_ok=True)
    new.symlink_to(folder)
    new.replace(link())


def variables(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The search paths of this environment, with a folder's modules and scripts in front."""
    return {
        name: os.pathsep.join(filter(None, [str(first), environment.get(name)]))
        for name, first in (("PYTHONPATH", folder), ("PATH", folder / "bin"))
    }


def for_command(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in an environment, for a command that shall keep the present packages."""
    folder = behind(link())
    return {**variables(folder, environment), VARIABLE: str(folder)} if folder else {}


def for_ray(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in the environment of a Ray that is about to start.

    Ray imports libraries into a rank before any code of ours runs there, so its workers need the
    link on their path from the start. Ray's own processes start while there is none.
    """
    switch_to(None)
    return variables(link(), environment)
