"""The init container of a group's pods: copies the SDK and the runtime into a shared volume.

Usage: `python -m kubecollective_operator.inject FOLDER`.
"""

from __future__ import annotations

import importlib.util
import shutil
import sys
from pathlib import Path


def inject(folder: Path) -> None:
    for package in ("kubecollective", "kubecollective_worker"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        shutil.copytree(Path(spec.origin).parent, folder / package, dirs_exist_ok=True)


if __name__ == "__main__":
    inject(Path(sys.argv[1]))
