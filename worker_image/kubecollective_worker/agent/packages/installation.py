"""Fills one new folder with packages, and checks that it leaves Ray and torch as they are."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from kubecollective_worker.agent.packages import installers
from kubecollective_worker.agent.packages.image import PROTECTED, Image, remove_stand_ins
from kubecollective_worker.agent.packages.installers import InstallError
from kubecollective_worker.agent.packages.pod import HIDES_IMAGE, STAGED
from kubecollective_worker.contracts.packages import name_of
from kubecollective_worker.host import package_folders

#: The folder comes first on the path, where these would hide what in site-packages hides them.
_HIDDEN = {*sys.stdlib_module_names, "kubecollective", "kubecollective_worker", "sitecustomize"}
#: What a rank imports as it starts. With its serializers, Ray loads pyarrow, pydantic and others.
_START_OF_A_RANK = """
import site, sys
site.addsitedir(sys.argv[1])
import ray.util, torch
ray.util.register_serializer(type("Any", (), {}), serializer=repr, deserializer=repr)
"""


class Installation:
    def __init__(self, work: Path) -> None:
        self._work, self._folder = work, work / STAGED
        self._image, self._installer = Image(), installers.choose(work)

    def resolve(self, requirements: Sequence[str], prefer: Sequence[str]) -> list[str]:
        """Install what the image lacks for these requirements, and return the pins of that."""
        wanted, earlier = list(map(_parse, requirements)), list(map(_parse, prefer))
        urls = {name_of(pin.name): pin.url for pin in earlier if pin.url}
        for each in wanted:
            each.url = each.url and urls.get(name_of(each.name), each.url)
        kept = [pin for pin in earlier if all(_allows(each, pin) for each in wanted)]
        try:
            self._resolve(wanted, kept)
        except InstallError:
            if not kept:
                raise
            self._resolve(wanted, [])
        if pins := self._finish():
            self._check_imports()
        return pins

    def install_pins(self, pins: Sequence[str]) -> None:
        self._empty_folder()
        self._installer.install(self._folder, ["--no-deps", "--", *pins])
        self._finish()

    def _resolve(self, wanted: Sequence[Requirement], kept: Sequence[Requirement]) -> None:
        self._empty_folder()
        self._image.write_stand_ins(self._folder)
        # These are requirements and no constraints, so that their own requirements count too.
        arguments = ["--", *map(str, wanted), *self._image.protected_pins()]
        if kept:
            constraints = self._work / "earlier-versions.txt"
            constraints.write_text("".join(f"{pin}\n" for pin in kept))
            arguments = [*self._installer.constraint_options(constraints), *arguments]
        try:
            self._installer.install(self._folder, arguments)
        except InstallError as error:
            if named := [n for n in PROTECTED if re.search(rf"(?<![\w-]){n} ?[<>=!~]", str(error))]:
                raise InstallError(f"{error}\n{self._never_replaced(named)}") from None
            raise
        remove_stand_ins(self._folder)

    def _empty_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def _finish(self) -> list[str]:
        for entry in list(self._folder.iterdir()):
            module = entry.name.removesuffix(".py")
            if module in PROTECTED and (entry.is_file() or (entry / "__init__.py").exists()):
                never = self._never_replaced([module])
                raise InstallError(f"a package brings a {module} of its own\n{never}")
            if module in _HIDDEN:
                entry.replace(self._work / f"hidden-{entry.name}")
        installed = importlib.metadata.distributions(path=[str(self._folder)])
        pins = sorted(map(_pin, installed))
        if any(name_of(pin) in self._image.versions for pin in pins):
            (self._folder / HIDES_IMAGE).touch()
        return pins

    def _check_imports(self) -> None:
        """A rank that cannot start would fail the whole group, and only at its next recovery.

        A package that replaces nothing can do that too, if Ray or torch import it where it exists.
        """
        environment = {**os.environ, **package_folders.variables(self._folder, os.environ)}
        argv = [sys.executable, "-c", _START_OF_A_RANK, str(self._folder)]
        code, words = installers.run(argv, environment)
        if code:
            raise InstallError(
                "with these packages no rank could start, because Ray or torch fails to load "
                f"(exit code {code}). Also name a fitting version of the package that fails below, "
                f"or use another image\n{words[-installers.MOST_CHARACTERS :]}"
            )

    def _never_replaced(self, names: Sequence[str]) -> str:
        own = " and ".join(f"{n} {self._image.versions.get(n, '')}".strip() for n in names)
        return (
            f"The group keeps its image's {own}. Ray and torch are never replaced: choose versions "
            "of the packages that work with them, or use another image."
        )


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise InstallError(f"{text!r} is no pip requirement\n{error}") from None


def _allows(requirement: Requirement, pin: Requirement) -> bool:
    """Whether the pin is one of a version, and the requirement has nothing against it."""
    if pin.url:
        return False
    if name_of(requirement.name) != name_of(pin.name):
        return True
    (exact,) = pin.specifier
    return not requirement.url and requirement.specifier.contains(exact.version, True)


def _pin(distribution: importlib.metadata.Distribution) -> str:
    name = name_of(distribution.name)
    if not (recorded := distribution.read_text("direct_url.json")):
        return f"{name}=={distribution.version}"
    origin = json.loads(recorded)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    fragments = [
        origin.get("archive_info", {}).get("hash"),
        origin.get("subdirectory") and f"subdirectory={origin['subdirectory']}",
    ]
    fragment = "&".join(filter(None, fragments))
    return f"{name} @ {url}#{fragment}" if fragment else f"{name} @ {url}"
