"""Run a program, never through a shell, and fail with its own words."""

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
    words = [str(word) for word in argv]
    try:
        done = subprocess.run(
            words, input=input or "", capture_output=True, errors="replace", env=env, cwd=cwd
        )
    except FileNotFoundError as error:
        raise SetupError(f"Cannot run {words[0]}: {error.filename} was not found.") from None
    if done.returncode == 0:
        return done.stdout
    output = done.stdout + done.stderr
    if check:
        raise CommandError(f"{shlex.join(words)} exited with {done.returncode}:\n{output.strip()}")
    return output
