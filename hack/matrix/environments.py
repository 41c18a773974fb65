"""Installs a leg's virtualenv, `.local/matrix/NAME`. uv's cache holds each package once."""

import sys
from pathlib import Path

from hack import bootstrap, paths, tools
from hack.commands import run
from hack.matrix.legs import Leg
from hack.once import digest, locked

#: What the tests themselves need. The cluster's tools import the last two.
_FOR_TESTS = (
    "hypothesis",
    "packaging",
    "pexpect",
    "pytest",
    "pytest-timeout",
    "cryptography",
    "pytest-kind",
)
_UV = paths.VENV / "bin" / "uv"


def python(version: str) -> Path:
    return tools._from_conda_forge("python", (f"python=={version}",)) / "bin" / "python"


def shells() -> Path:
    """The folder that holds fish and zsh."""
    return tools._from_conda_forge("shells", ("fish==4.6.0", "zsh==5.9")) / "bin"


def install(leg: Leg) -> Path:
    """Return the folder of the leg's programs. It is made again when the leg or a floor changes."""
    folder = paths.LOCAL / "matrix" / leg.name
    stamp = folder / "installed-from"
    wanted = (leg.python, leg.worker, leg.lowest, leg.beside, _FOR_TESTS)
    inputs = digest(repr(wanted), bootstrap.PROJECT.read_bytes())
    with locked(folder):
        if not (stamp.exists() and stamp.read_text() == inputs):
            print(f"Installing the packages of {leg.name}", file=sys.stderr, flush=True)
            _fill(folder, leg)
            stamp.write_text(inputs)
    return folder / "bin"


def _fill(folder: Path, leg: Leg) -> None:
    interpreter = python(leg.python) if leg.python else sys.executable
    run(_UV, "venv", "--clear", "--python", interpreter, folder)
    project = f"--editable={paths.ROOT}{'[worker]' * leg.worker}"
    resolution = f"--resolution={'lowest-direct' if leg.lowest else 'highest'}"
    # Otherwise the first call that imports much of torch would spend its timeout on compiling.
    compiled = ["--compile-bytecode"] * leg.worker
    run(_UV, "pip", "install", "--python", folder, resolution, *compiled, project, *leg.beside)
    # Apart, so that these are not at their lowest. test_client.py finds any floor that this moves.
    run(_UV, "pip", "install", "--python", folder, *_FOR_TESTS)
    run(_UV, "pip", "check", "--python", folder)
