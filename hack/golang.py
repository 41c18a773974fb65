"""Programs and manifests that are published as Go modules, built or fetched once into the cache."""

import json
import os
import shutil
from pathlib import Path

from hack import tools
from hack.commands import run
from hack.once import cached


def program(name: str, package: str, version: str) -> Path:
    def build(folder: Path) -> None:
        no_debug_information = ("-gcflags=all=-dwarf=false", "-ldflags=-s -w")
        _go(folder, "install", "-trimpath", *no_debug_information, f"{package}@v{version}")

    folder = cached(f"{name}-{version}", f"Building {name} {version}, for some minutes", build)
    return folder / package.rpartition("/")[2]


def manifests(name: str, module: str, version: str, subfolder: str) -> Path:
    """A folder with the YAML files under one folder of a module."""

    def fetch(folder: Path) -> None:
        found = json.loads(_go(folder, "mod", "download", "-json", f"{module}@v{version}"))
        root = Path(found["Dir"], subfolder)
        for source in root.rglob("*.yaml"):  # one by one, as Go's own copy is read-only
            target = folder / source.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    return cached(f"{name}-manifests-{version}", f"Fetching {name} {version}'s manifests", fetch)


def _go(folder: Path, *arguments: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "GOROOT"}
    env = {**inherited, **tools.GO_SETTINGS, "CGO_ENABLED": "0", "GOBIN": str(folder)}
    return run(tools.go(), *arguments, env=env, cwd=folder)
