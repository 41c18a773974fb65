"""Keeps a warm rank's `sys.path` on the packages that are in force in its pod."""

from __future__ import annotations

import importlib
import importlib.metadata
import site
import sys
from pathlib import Path
from types import ModuleType

from kubecollective_worker.host import package_folders

#: By name, version and URL.
_Distributions = dict[tuple[str, str, str | None], importlib.metadata.Distribution]


class RankPackages:
    """Create it before torch is imported."""

    def __init__(self) -> None:
        self._link = package_folders.link()
        self._folder: Path | None = None
        self._use(package_folders.behind(self._link))
        if self._folder:
            _bind_imported_packages(self._link, self._folder)

    def follow(self) -> None:
        """Call it before the user's code runs. It says which imported modules are outdated."""
        folder = package_folders.behind(self._link)
        if folder == self._folder:
            return
        before, after = _distributions(self._folder), _distributions(folder)
        both = before | after
        outdated = {key[0] for key in before.keys() ^ after.keys() if _is_imported(both[key])}
        self._use(folder)
        if outdated:
            print(
                f"kubecollective: this rank keeps the {', '.join(sorted(outdated))} that it "
                "imported before the packages changed, until group.reset()",
                file=sys.stderr,
            )

    def _use(self, folder: Path | None) -> None:
        old, new = str(self._folder or self._link), str(folder or self._link)
        if old in sys.path:
            sys.path[sys.path.index(old)] = new
        elif folder:
            sys.path.insert(0, new)
        self._folder = folder
        importlib.invalidate_caches()
        if folder:
            site.addsitedir(new)  # for its .pth files


def _bind_imported_packages(link: Path, folder: Path) -> None:
    """Ray has imported some through the link, where their submodules may later be other ones."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and isinstance(path := vars(module).get("__path__"), list):
            path[:] = [entry.replace(f"{link}/", f"{folder}/", 1) for entry in path]


def _distributions(folder: Path | None) -> _Distributions:
    found = importlib.metadata.distributions(path=[str(folder)]) if folder else ()
    return {(each.name, each.version, each.read_text("direct_url.json")): each for each in found}


def _is_imported(distribution: importlib.metadata.Distribution) -> bool:
    modules = (
        ".".join([*file.parent.parts, file.name.partition(".")[0]]).removesuffix(".__init__")
        for file in distribution.files or ()
        if file.suffix in (".py", ".so")
    )
    return any(module in sys.modules for module in modules)
