"""Where the development tools keep things.

What belongs to one checkout is under `.local`. What is slow to fetch or build, and the same for
every checkout, is in a cache that they share.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCAL = ROOT / ".local"
VENV = LOCAL / "venv"
SOURCE_ROOTS = (ROOT / "sdk", ROOT / "operator", ROOT / "worker_image")


def cache() -> Path:
    if named := os.environ.get("KUBECOLLECTIVE_CACHE"):
        return Path(named).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kubecollective"
