"""What a group's packages are made of, and the rules for a requirement."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

#: Takes `requirements`, one on each line, and answers when they are installed or have failed.
INSTALL_PATH = "/v1/packages"
INSTALL_FAILED = "InstallFailed"

MAX_REQUIREMENTS = 200
MAX_REQUIREMENT_LENGTH = 400
#: Of all the text in a lock, which must fit into a report and a status.
MAX_LOCK_CHARACTERS = 128 << 10

# These patterns mean the same in RE2, which CEL uses, and in Python.
_NAME = "[A-Za-z0-9][-A-Za-z0-9_.]*"
#: It starts with a name, so no installer can take it for an option or a path.
REQUIREMENT = f"{_NAME} *([(<>=!~;@[][ -~]*)?"
REQUIREMENT_HELP = "must be a pip requirement, such as einops==0.8.1 or name @ URL, and no option"
CREDENTIALS = "(?i)https?://[^/]*@|://[^/]*:[^/]*@|://[^ ]*[?$]"
CREDENTIALS_HELP = (
    "its URL would show in the status, so it may have no credentials, query or variable: "
    "use a netrc file, or an index from a Secret"
)


@dataclass(frozen=True)
class RolePins:
    role: str
    #: All that its pods have on top of their image, each as `name==version` or `name @ URL`.
    pins: tuple[str, ...] = ()


@dataclass(frozen=True)
class PackageLock:
    """A group's requirements, and the exact versions that they were resolved to."""

    from_spec: tuple[str, ...] = ()
    #: With `group.install`.
    added: tuple[str, ...] = ()
    roles: tuple[RolePins, ...] = ()
    #: It was not made for these pods, so its pins only say which versions to prefer.
    stale: bool = False

    def pins(self, role: str) -> tuple[str, ...]:
        return next((each.pins for each in self.roles if each.role == role), ())

    @property
    def texts(self) -> list[str]:
        return [*self.from_spec, *self.added, *(pin for role in self.roles for pin in role.pins)]


@dataclass(frozen=True)
class PackagesReport:
    #: The `spec.packages` that the rest is about.
    wanted: tuple[str, ...] = ()
    #: The lock in force, if there is one yet.
    lock: PackageLock | None = None
    #: Why `wanted` is not in force, or why a new pod lacks what is.
    failure: str = ""
    #: Whether a role cannot form before its pods have the packages, and what has gone wrong there.
    waiting: bool = False
    obstacle: str = ""


def name_of(requirement: str) -> str:
    """The name of a requirement's or a pin's package, as an index spells it."""
    found = re.match(_NAME, requirement)
    return re.sub("[-_.]+", "-", found[0]).lower() if found else ""


def refusal(requirements: Sequence[str]) -> str:
    """Say what is wrong with these requirements, or return "". It repeats no credentials."""
    if len(requirements) > MAX_REQUIREMENTS:
        return f"there may be {MAX_REQUIREMENTS} requirements, and there are {len(requirements)}"
    return next(filter(None, map(_refusal_of_one, requirements)), "")


def lock_refusal(lock: PackageLock) -> str:
    """Say why a status cannot hold this lock, or return ""."""
    if sum(len(text) + 3 for text in lock.texts) > MAX_LOCK_CHARACTERS:
        return "there are too many packages for the group's status. Put some into the image"
    return next(filter(None, map(_refusal_of_one, lock.texts)), "")


def shortened(failure: str, length: int) -> str:
    """Keep a failure's first line, and as much as fits of the end of the installer's words."""
    if len(failure) <= length:
        return failure
    first, _, words = failure.partition("\n")
    start = f"{first[: length // 2]}\n..."
    return start + words[len(start) - length :]


def _refusal_of_one(text: str) -> str:
    if len(text) > MAX_REQUIREMENT_LENGTH:
        return f"{name_of(text[:40])}: may have at most {MAX_REQUIREMENT_LENGTH} characters"
    if re.search(CREDENTIALS, text):
        return f"{name_of(text) or 'a requirement'}: {CREDENTIALS_HELP}"
    return "" if re.fullmatch(REQUIREMENT, text) else f"{text!r}: {REQUIREMENT_HELP}"
