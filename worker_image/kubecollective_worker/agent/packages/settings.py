"""Reads where the user has told pip or uv to look for packages. Neither reads the other's."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_PIP_INDEX_KEYS = ("index-url", "extra-index-url", "find-links", "no-index")

#: By pip's key, the variable that says the same to uv, and what separates its values.
_FOR_UV = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "constraint": ("UV_CONSTRAINT", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "proxy": ("ALL_PROXY", " "),
}
_UV_DEFAULT_INDEX = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_UV_OTHER_INDEXES = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
# Python 3.10 has no parser for TOML, and only the presence of these keys matters.
_TOML_DEFAULT_INDEX = re.compile(r"^[^#\n]*((?<!-)index-url *=|(default|no-index) *= *true)", re.M)
_TOML_ANY_INDEX = re.compile(r"^[^#\n]*(\bindex(-url)? *[=\]]|find-links *=)", re.M)


class Settings:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        #: By the name of the option, such as `index-url`.
        self.pip = _pip_settings(environment)
        self._uv_files = {
            file: _text(file) for file in _uv_files(environment) if os.path.isfile(file)
        }

    def pip_has_index(self) -> bool:
        return any(key in self.pip for key in _PIP_INDEX_KEYS)

    def uv_index(self) -> str:
        """The variable or the file that gives uv any index, or ""."""
        return self._find((*_UV_DEFAULT_INDEX, *_UV_OTHER_INDEXES), _TOML_ANY_INDEX)

    def pip_settings_for_uv(self) -> tuple[dict[str, str], list[str]]:
        """The variables and options that say to uv what pip was told, unless uv has its index."""
        if self._find(_UV_DEFAULT_INDEX, _TOML_DEFAULT_INDEX):
            return {}, []
        variables = {}
        for key, (name, separator) in _FOR_UV.items():
            if key in self.pip and not self._environment.get(name):
                variables[name] = separator.join(self.pip[key].split())
        if "no-index" not in self.pip:
            return variables, []
        variables.pop("UV_DEFAULT_INDEX", None)
        variables.pop("UV_EXTRA_INDEX_URL", None)
        return variables, ["--no-index"]

    def without_credentials(self, text: str) -> str:
        # A password with a character that it should have escaped is found only by comparing.
        for value in (*self.pip.values(), *self._environment.values(), *self._uv_files.values()):
            for credentials in re.findall(r"://(\S+)@", value):
                text = text.replace(f"{credentials}@", "****@")
        text = re.sub(r"://[^/\s]+@", "://****@", text)
        return re.sub(r"(://[^\s?]+\?)[^\s)`'\"]+", r"\1****", text)

    def _find(self, variables: tuple[str, ...], in_file: re.Pattern[str]) -> str:
        found = [name for name in variables if self._environment.get(name)]
        found += [str(file) for file, text in self._uv_files.items() if in_file.search(text)]
        return found[0] if found else ""


def _pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    files = configparser.RawConfigParser()
    for file in _pip_files(environment):
        try:
            files.read(file)
        except (configparser.Error, UnicodeError):
            # The parser's own message repeats the line, which may hold a password.
            raise ValueError(f"{file} is not an INI file in UTF-8 without a BOM") from None
    given = [item for name in ("global", "install") if name in files for item in files.items(name)]
    given += [(name[4:], value) for name, value in environment.items() if name.startswith("PIP_")]
    settings = {}
    for name, value in given:
        key = name.lower().replace("_", "-").removeprefix("--")
        if value:
            settings["index-url" if key == "pypi-url" else key] = value
    if settings.get("no-index", "").lower() in ("0", "n", "no", "f", "false", "off"):
        del settings["no-index"]
    return settings


def _pip_files(environment: Mapping[str, str]) -> list[Path]:
    """As pip reads them: a later one overrides an earlier one."""
    named = environment.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    system, user = _config_folders(environment)
    files = [*(folder / "pip/pip.conf" for folder in system), Path("/etc/pip.conf")]
    if not (named and os.path.exists(named)):
        files += [Path(os.path.expanduser("~/.pip/pip.conf")), user / "pip/pip.conf"]
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]


def _uv_files(environment: Mapping[str, str]) -> list[Path]:
    if named := environment.get("UV_CONFIG_FILE"):
        return [Path(named)]
    if environment.get("UV_NO_CONFIG", "0").lower() not in ("", "0", "false"):
        return []
    system, user = _config_folders(environment)
    return [Path("uv.toml"), *(each / "uv/uv.toml" for each in (user, *system, Path("/etc")))]


def _config_folders(environment: Mapping[str, str]) -> tuple[list[Path], Path]:
    system = (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return list(map(Path, system)), Path(user)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")
