"""Prints the surface of a source tree. `read` runs this with that tree on PYTHONPATH."""

import contextlib
import importlib.util
import sys
from pathlib import Path

from hack.compatibility.surface import coordinator, dumps, operator, plugin, python, schemas

tree = Path(sys.argv[1]).resolve()
for package in python.PACKAGES:
    found = importlib.util.find_spec(package)
    if not (found and found.origin and Path(found.origin).resolve().is_relative_to(tree)):
        sys.exit(f"{package} would not be imported from {tree}.")

with contextlib.redirect_stdout(sys.stderr):
    surface = {
        name: properties
        for part in (python, plugin, coordinator, operator, schemas)
        for name, properties in part.read(tree).items()
    }
sys.stdout.write(dumps(surface))
