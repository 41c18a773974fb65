"""The release that this checkout must stay compatible with, and how to run either one's code."""

import os
import tempfile
from pathlib import Path

from hack import paths
from hack.commands import run
from hack.errors import CommandError, SetupError
from hack.once import cached

COMMIT = "70e3758e87487683a0eda8a4d47e1edc3c385035"
#: What was recorded from that commit.
RECORDED = paths.ROOT / "tests" / "compatibility" / "recorded"


def tree(repository: Path = paths.ROOT) -> Path:
    """A folder with the release's files. All checkouts share it, so copy it before a change."""
    try:
        run("git", "cat-file", "-e", f"{COMMIT}^{{commit}}", cwd=repository)
    except CommandError as error:
        raise SetupError(
            f"The compatibility gate needs the release, commit {COMMIT[:7]}, and {repository} does "
            f"not have it. In a shallow clone, run `git fetch --unshallow`.\n{error}"
        ) from None

    def unpack(folder: Path) -> None:
        with tempfile.NamedTemporaryFile() as archive:
            run("git", "archive", f"--output={archive.name}", COMMIT, cwd=repository)
            run("tar", "--extract", "--no-same-owner", f"--file={archive.name}", cwd=folder)

    return cached(f"release-{COMMIT[:12]}", "Unpacking the release", unpack)


def source_roots(tree: Path) -> list[Path]:
    return [tree / root.name for root in paths.SOURCE_ROOTS]


def environment(tree: Path) -> dict[str, str]:
    """The environment of a Python process that imports the product from this source tree."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, source_roots(tree)))}
