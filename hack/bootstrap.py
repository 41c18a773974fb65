"""Make the virtualenv match the lock file or, with `--lock`, the lock match pyproject.toml.

This runs before anything is installed, so it uses only the standard library. It adds to a
virtualenv that exists and never empties it, because running pods have it mounted.
"""

import re
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # kopf needs it; the client and the runtime need only 3.10
    sys.exit("This needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 ...")

from hack import paths
from hack.commands import run
from hack.errors import CommandError, SetupError
from hack.once import digest, locked

PROJECT = paths.ROOT / "pyproject.toml"
LOCK = paths.ROOT / "requirements.lock"
OPERATOR_LOCK = paths.ROOT / "operator" / "requirements.lock"

_PYTHON = paths.VENV / "bin" / "python"
_UV = paths.VENV / "bin" / "uv"
_STAMP = paths.VENV / "installed-from"


def install() -> None:
    inputs = digest(PROJECT.read_bytes(), LOCK.read_bytes())
    if _STAMP.exists() and _STAMP.read_text() == inputs:
        return
    _ensure_uv()
    print("Installing the Python packages", file=sys.stderr, flush=True)
    # Pods mount the packages read-only, so their bytecode is compiled now or at every import.
    _uv("install", "--compile-bytecode", "--require-hashes", "--requirements", LOCK)
    _uv("install", "--no-deps", "--no-build-isolation", "--editable", paths.ROOT)
    _STAMP.write_text(inputs)


def lock(options: list[str]) -> None:
    """Pin for every supported Python and platform, with hashes and no registry's address."""
    _ensure_uv()
    resolve = ("compile", PROJECT, "--universal", "--python-version=3.11", "--generate-hashes")
    plain = ("--no-header", "--no-annotate", *options)
    _uv(*resolve, *plain, "--all-extras", "--group=dev", "--output-file", LOCK)
    _uv(*resolve, *plain, "--extra=operator", "--constraints", LOCK, "--output-file", OPERATOR_LOCK)


def _ensure_uv() -> None:
    if _UV.exists():
        return
    try:
        run(sys.executable, "-m", "venv", paths.VENV)
    except CommandError:
        raise SetupError("This Python cannot make a virtualenv. Install python3-venv.") from None
    pin = paths.VENV / "uv.txt"
    pin.write_text(re.findall(r"^uv==.*\n(?: .*\n)*", LOCK.read_text(), re.MULTILINE)[0])
    run(_PYTHON, "-m", "pip", "install", "--require-hashes", "--requirement", pin)


def _uv(*arguments: str | Path) -> None:
    run(_UV, "pip", *arguments, "--python", _PYTHON, cwd=paths.ROOT)


if __name__ == "__main__":
    try:
        with locked(paths.VENV):
            if sys.argv[1:2] == ["--lock"]:
                lock(sys.argv[2:])
            install()
    except SetupError as error:
        sys.exit(str(error))
