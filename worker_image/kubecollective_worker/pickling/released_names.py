"""The module paths that release 0.1.0 used for classes and functions that have since moved.

A pickle names a class or a function by its module. A client and a group may be of different
releases, so every pickle between them uses the released path, and both ends translate it. Add a row
when you move anything that a call's function, arguments, result or error can refer to.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import Any

from kubecollective_worker.contracts.builtin_calls import BuiltinCall

_SDK, _RUNTIME = "kubecollective.", "kubecollective_worker."

#: From the released "module:name" within the runtime to today's.
MOVED = {
    _RUNTIME + released: today
    for released, today in {
        "actor_groups.api:create_collective_group": (
            _SDK + "actor_groups.api:create_collective_group"
        ),
        "actor_groups.api:destroy_all_collective_groups": (
            _SDK + "actor_groups.api:destroy_all_collective_groups"
        ),
        "actor_groups.api:destroy_collective_group": (
            _SDK + "actor_groups.api:destroy_collective_group"
        ),
        "actor_groups.api:get_collective_groups": _SDK + "actor_groups.api:get_collective_groups",
        "actor_groups.handle:ActorGroup": _SDK + "actor_groups.handle:ActorGroup",
        "calls.command:CommandFailed": _RUNTIME + "contracts.builtin_calls:CommandFailed",
        "calls.command:run_command": _RUNTIME + "rank.builtin_calls.command:run_command",
        "calls.context:Context": _RUNTIME + "rank.context:Context",
        "calls.contract:Interrupted": _RUNTIME + "contracts.errors:Interrupted",
        "calls.executor:ResultTooLarge": _RUNTIME + "contracts.errors:ResultTooLarge",
        "calls.folder:File": _RUNTIME + "contracts.builtin_calls:File",
        "fabric.check:check": _RUNTIME + "rank.builtin_calls.fabric_check:check_fabric",
        "rank.errors:FormationError": _RUNTIME + "contracts.errors:FormationError",
        "seat:Rendezvous": _RUNTIME + "contracts.ranks:Rendezvous",
        "seat:Seat": _RUNTIME + "contracts.ranks:RankInfo",
    }.items()
}
_RELEASED = {today: released for released, today in MOVED.items()}

#: That release's runtime knows no built-in call by name. It runs the function in the payload.
_BUILTIN_FUNCTIONS = {
    BuiltinCall.CHECK_FABRIC: _RUNTIME + "fabric.check:check",
    BuiltinCall.RUN_COMMAND: _RUNTIME + "calls.command:run_command",
}


@dataclass(frozen=True)
class Reference:
    """Unpickles as the object at "module:name", which need not exist where it is pickled."""

    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)


def released_reference(value: Any) -> Reference | None:
    """What to pickle in place of a class or function that has moved."""
    path = _RELEASED.get(f"{getattr(value, '__module__', '')}:{value.__qualname__}")
    return Reference(path) if path else None


def builtin_function(name: BuiltinCall) -> Reference | None:
    """The function to put in a built-in call's payload, if the released runtime has that call."""
    return Reference(_BUILTIN_FUNCTIONS[name]) if name in _BUILTIN_FUNCTIONS else None


def resolve_name(path: str) -> Any:
    """As `pkgutil.resolve_name`, but it also finds what has moved."""
    return pkgutil.resolve_name(MOVED.get(path, path))
