"""Parses and matches the patterns of a .gitignore file, as gitignore(5) defines them.

A pattern is matched against one entry of a directory walk, and not against that entry's parents.
The pathspec library matches the parents too, so with it `!data/` would include files that git still
ignores.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_TOKEN = re.compile(r"(?<![^/])\*\*+(?:/|$)|\*+|\[[!^]?\]?[^\]]*\]|\\?.", re.DOTALL)


@dataclass(frozen=True)
class IgnoreRule:
    base: Path
    pattern: re.Pattern[str]
    ignores: bool
    only_folders: bool


def read_rules(base: Path, name: str = ".gitignore") -> list[IgnoreRule]:
    if not (base / name).is_file():
        return []
    lines = (base / name).read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    return [rule for line in lines if (rule := _parse(base, line))]


def is_ignored(path: Path, is_folder: bool, rules: Sequence[IgnoreRule]) -> bool:
    """Whether the path is ignored. The last rule that matches decides."""
    text = path.as_posix()
    for rule in reversed(rules):
        name = text[len(rule.base.as_posix()) :].lstrip("/")
        if (is_folder or not rule.only_folders) and rule.pattern.fullmatch(name):
            return rule.ignores
    return False


def _parse(base: Path, line: str) -> IgnoreRule | None:
    line = re.sub(r"(?<!\\) +$", "", line)
    glob = line.removeprefix("!").removesuffix("/")
    if not glob or line.startswith("#"):
        return None
    depth = "" if "/" in glob else "(?:.*/)?"
    try:
        pattern = re.compile(depth + _TOKEN.sub(_translate, glob.removeprefix("/")), re.DOTALL)
    except re.error:
        return None  # git also skips an invalid pattern.
    return IgnoreRule(base, pattern, not line.startswith("!"), line.endswith("/"))


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("**") and token.endswith("/"):
        return "(?:.*/)?"
    if token.startswith("*"):
        everything = token != "*" and match.string.endswith(f"/{token}", 0, match.end())
        return ".+" if everything and match.end() == len(match.string) else "[^/]*"
    if token == "?":
        return "[^/]"
    if token.startswith("[") and len(token) > 2:
        return "(?!/)[" + re.sub("^!", "^", token[1:]).replace("[", r"\[")
    return re.escape(token[-1])
