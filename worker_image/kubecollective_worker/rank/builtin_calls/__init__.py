"""The function behind each built-in call. It runs on every rank, and takes `ctx` first.

To add one, name it in `contracts/builtin_calls.py`, write it in a module here, and list it below.
Its arguments and results should be plain data. `measure` in the SDK's `plugin/check.py` shows how
to send it.

A built-in call is queued like any other: it waits for the running call, and a job takes none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.rank.builtin_calls.cell import run_cell
from kubecollective_worker.rank.builtin_calls.command import run_command
from kubecollective_worker.rank.builtin_calls.fabric_check import check_fabric
from kubecollective_worker.rank.builtin_calls.on_formed import run_on_formed

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    BuiltinCall.CHECK_FABRIC: check_fabric,
    BuiltinCall.ON_FORMED: run_on_formed,
    BuiltinCall.RUN_CELL: run_cell,
    BuiltinCall.RUN_COMMAND: run_command,
}


def named(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise LookupError(
            f"this group's runtime is older than the plugin, and has no built-in call {name!r}. "
            "Upgrade the operator, then delete the group and apply it again"
        )
    return _FUNCTIONS[name]
