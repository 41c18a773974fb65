"""The calls that give a role its `on_formed` function, and take it away."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kubecollective.client.packing import pack
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import Call


def pack_on_formed(
    function: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    timeout: float | None,
) -> Call:
    if function is None and (args or kwargs):
        raise TypeError("on_formed(None) removes the function, and takes no other arguments")
    if function is not None and not callable(function):
        raise TypeError(f"expected a function, or None to remove the present one, not {function!r}")

    # A runtime that knows no built-in call by name runs this. It is local, to travel by value.
    def refuse(*_: Any, **__: Any) -> None:
        raise LookupError(
            "this group's runtime is older than the client, and has no on_formed. Upgrade the "
            "operator, then delete the group and apply it again"
        )

    name = BuiltinCall.REMOVE_ON_FORMED if function is None else BuiltinCall.ON_FORMED
    call = pack(refuse, (function, *args), kwargs, None, timeout, repeated=True)
    return replace(call, builtin=name.value)
