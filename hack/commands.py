"""Run a program, never through a shell. If it fails, raise an error that holds its output."""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from hack.errors import CommandError, SetupError


def run(
    *argv: str | Path,
    input: str | None = None,
    check: bool = True,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Return the standard output; after a failure with `check=False`, the standard error too."""
    arguments = [str(word) for word in argv]
    try:
        done = subprocess.run(
            arguments, input=input or "", capture_output=True, errors="replace", env=env, cwd=cwd
        )
    except FileNotFoundError as error:
        raise SetupError(f"Cannot run {arguments[0]}: {error.filename} was not found.") from None
    if done.returncode == 0:
        return done.stdout
    output = done.stdout + done.stderr
    if check:
        raise CommandError(
            f"{shlex.join(arguments)} exited with {done.returncode}:\n{output.strip()}"
        )
    return output
