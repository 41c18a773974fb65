"""`make bench`, or only some of it: `make bench ARGS="startup calls"`."""

import subprocess
import sys

NAMES = [
    "startup",
    "jobs",
    "training",
    "calls",
    "plugin",
    "cp",
    "recovery",
    "preload",
    "edit",
    "spares",
    "snapshots",
    "weights",
    "gpu",
    "ray_backend",
    "aggregate",
    "scale",
    "coordinator",
]


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"There is no benchmark {unknown[0]!r}. Choose from: {', '.join(NAMES)}.")
    broken = []
    for name in names or NAMES:
        print(f"\n== {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"bench.{name}"]):
            broken.append(name)
    if broken:
        sys.exit(f"These could not be measured: {', '.join(broken)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
