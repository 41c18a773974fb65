"""Runs uv or pip, so that it writes into one folder whatever its settings say."""

from __future__ import annotations

import abc
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubecollective_worker.agent.packages.settings import Settings
from kubecollective_worker.contracts.text import plain

MOST_CHARACTERS = 8000
#: pip prints one of these for each package of the image that it comes across.
_CHATTER = re.compile("Requirement already satisfied|INFO: pip is looking at multiple versions")
#: These would choose another Python, or show the installer other packages than the stand-ins.
_DROPPED_VARIABLES = ("PIP_PYTHON", "PYTHONPATH", "UV_SYSTEM_PYTHON")


class InstallError(Exception):
    """Its first line says what has failed, and the others are the installer's own."""


class Installer(abc.ABC):
    name: str

    def __init__(self, work: Path, settings: Settings) -> None:
        self._work, self._settings = work, settings
        self._environment = {k: v for k, v in os.environ.items() if k not in _DROPPED_VARIABLES}
        # The home folder may be read-only, and under `kc.local` it is the user's own.
        cache = f"{self.name.upper()}_CACHE_DIR"
        if not os.access(self._environment.get(cache, ""), os.W_OK):
            self._environment[cache] = str(work.parent / f"{self.name}-cache")

    @abc.abstractmethod
    def install(self, folder: Path, arguments: Sequence[str]) -> None:
        """Install into a folder, with the scripts in its `bin`. What it holds counts as there."""

    def constraint_options(self, file: Path) -> list[str]:
        return ["--constraint", str(file)]

    def _run(self, argv: Sequence[str], variables: Mapping[str, str]) -> None:
        code, output = run(argv, {**self._environment, **variables})
        if code:
            lines = self._settings.without_credentials(output).splitlines()
            words = "\n".join(line for line in lines if not _CHATTER.match(line))
            raise InstallError(f"{self.name} ended with {code}\n{words[-MOST_CHARACTERS:]}")


class Uv(Installer):
    name = "uv"

    def install(self, folder: Path, arguments: Sequence[str]) -> None:
        variables, options = self._settings.pip_settings_for_uv()
        options += ["--python", sys.executable, "--target", str(folder), "--no-progress"]
        argv = [_find_uv() or "uv", "pip", "install", *options, *arguments]
        self._run(argv, {**variables, "UV_NO_WRAP": "1"})

    def constraint_options(self, file: Path) -> list[str]:
        """For uv, the option takes the place of the variable."""
        variables = self._environment | self._settings.pip_settings_for_uv()[0]
        files = [str(file), *variables.get("UV_CONSTRAINT", "").split()]
        return [f"--constraint={each}" for each in files]


class Pip(Installer):
    """With `--target` pip ignores what the folder holds. So it runs in a virtualenv around that."""

    name = "pip"

    def install(self, folder: Path, arguments: Sequence[str]) -> None:
        prefix = self._work / "venv"
        venv.create(prefix, clear=True, symlinks=True)
        (site,) = prefix.glob("lib/*/site-packages")
        folder.replace(site)
        # This gives it pip itself, and what a build without isolation needs. An isolated build
        # goes without all that the file lists, so the standard library must not be in it.
        standard = (os.path.dirname(os.__file__), "lib-dynload")
        image = site / "kubecollective-image.pth"
        image.write_text(
            "".join(f"{entry}\n" for entry in sys.path if not entry.endswith(standard))
        )
        (prefix / "pip.conf").symlink_to(Path(sys.prefix, "pip.conf"))
        python, own_scripts = prefix / "bin/python", set((prefix / "bin").iterdir())
        # With -I, a module in the working directory cannot hide one of pip's.
        argv = [str(python), "-I", "-m", "pip", "install", "--disable-pip-version-check"]
        argv += ["--no-input", "--no-user", "--target=", "--root=/", f"--prefix={prefix}"]
        self._run([*argv, "--progress-bar=off", "--no-warn-conflicts", *arguments], {})
        image.unlink()
        site.replace(folder)
        (folder / "bin").mkdir(exist_ok=True)
        for script in set((prefix / "bin").iterdir()) - own_scripts:
            _use_images_python(script, python)
            script.replace(folder / "bin" / script.name)


def choose(work: Path) -> Installer:
    """Take uv, which is faster, unless only pip has been told where the packages are."""
    settings = Settings(os.environ)
    has_pip = importlib.util.find_spec("pip") is not None
    for_pip, for_uv = settings.pip_has_index(), settings.uv_index()
    if _find_uv() and (for_uv or not (has_pip and for_pip)):
        return Uv(work, settings)
    if not has_pip:
        raise InstallError("the image has neither uv nor pip. Install one of them in it")
    if for_uv and not for_pip:
        raise InstallError(
            f"the image has only pip, which does not read {for_uv}. Set PIP_INDEX_URL, or install "
            "uv in the image"
        )
    return Pip(work, settings)


def run(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[int, str]:
    """Return a program's exit code, and all that it has printed."""
    done = subprocess.run(
        argv,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    return done.returncode, plain(done.stdout.decode(errors="replace")).strip()


def _find_uv() -> str | None:
    return shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))


def _use_images_python(script: Path, python: Path) -> None:
    if (content := script.read_bytes()).startswith(b"#!"):
        script.write_bytes(content.replace(os.fsencode(python), os.fsencode(sys.executable), 1))
