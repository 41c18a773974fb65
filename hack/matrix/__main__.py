"""Run legs of the matrix: `python -m hack.matrix [LEG...] [-- PYTEST ARGUMENT...]`.

There are three more names. `tools` has real shells, kubectl and an old Python. `pythons` has
clients with another Python than their group. `cluster` has each leg's client against a real group,
and needs root.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hack import paths
from hack.errors import SetupError
from hack.matrix import environments, legs

NAMES = [*legs.BY_NAME, "tools", "pythons", "cluster"]
_PYTEST = ("-m", "pytest", "-q")


def _commands(name: str, chosen: list[str]) -> Iterator[list[str | Path]]:
    if name == "tools":
        yield [sys.executable, *_PYTEST, *(chosen or ["tests/matrix/tools"])]
    elif name == "pythons":
        for version in legs.CLIENT_PYTHONS:
            environments.python(version)
        isolated = [sys.executable, "-m", "hack.isolated", "python"]
        yield [*isolated, *_PYTEST, *(chosen or ["tests/matrix/pythons"])]
    elif name == "cluster":
        for leg in legs.CLIENTS:
            environments.install(leg)
        on_cluster = [sys.executable, "-m", "hack.cluster", "run"]
        yield [*on_cluster, sys.executable, *_PYTEST, *(chosen or ["tests/matrix/cluster"])]
        if not chosen:
            lowest = environments.install(legs.BY_NAME["lowest"]) / "python"
            yield [*on_cluster, lowest, *_PYTEST, "-m=not slow", "tests/e2e/shared_pods"]
    else:
        leg = legs.BY_NAME[name]
        python = environments.install(leg) / "python"
        yield [python, "-m", "hack.isolated", "python", *_PYTEST, *(chosen or leg.tests)]


def _passes(name: str, chosen: list[str]) -> bool:
    try:
        codes = [subprocess.call(command, cwd=paths.ROOT) for command in _commands(name, chosen)]
    except SetupError as error:
        print(error, file=sys.stderr)
        return False
    return not any(codes)


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    names, chosen = arguments[:end] or NAMES, arguments[end + 1 :]
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"There is no leg {unknown[0]!r}. Choose from: {', '.join(NAMES)}.")
    results = []
    for name in names:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        results.append((name, _passes(name, chosen), time.monotonic() - start))
    print()
    for name, passed, seconds in results:
        print(f"{'ok    ' if passed else 'FAILED'} {name} ({seconds:.0f} s)")
    return 0 if all(passed for _, passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
