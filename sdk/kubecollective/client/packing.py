"""Turns a function and its arguments into a `Call`, and a `CallResult` into values or an error."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from types import FunctionType, ModuleType
from typing import Any

from kubecollective.client.own_code import OwnCode, imports_in_bytecode
from kubecollective.errors import CallRefused, Error, GroupReformed, GroupUnavailable, RankError
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind
from kubecollective_worker.pickling import pickler, released_names
from kubecollective_worker.pickling.ray_references import References
from kubecollective_worker.sequencing import policy

#: One for the process, as `sys.modules` is.
_own_code = OwnCode()


def pack(
    target: Callable[..., Any] | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rank: int | None,
    timeout: float | None,
    repeated: bool = False,
) -> Call:
    """Pickle a call, with the caller's modules that it needs.

    `target` is a function, or the name of one of the actor's methods. A call that the group
    may run again later is `repeated`: its Ray objects then last as long as this process.
    """
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
    modules: set[str] = set()

    def watch(value: Any, defined_in_pickle: bool) -> None:
        if not defined_in_pickle:
            if callable(value):
                modules.add(str(getattr(value, "__module__", "")))
            elif isinstance(value, ModuleType):
                modules.add(value.__name__)
        elif isinstance(value, FunctionType):
            package = value.__globals__.get("__package__")
            modules.update(imports_in_bytecode(value.__code__, package))

    references = None if repeated else References()
    payload = pickler.dumps((target, args, kwargs), watch=watch, references=references)
    call = Call(payload, _own_code.zips(modules), rank, timeout, references=references)
    if references:  # Only a Ray driver has any, and Ray makes that use the group's Python.
        return _checked(call)

    def repack() -> bytes:
        return pickler.dumps((target, args, kwargs), as_source=True)

    return _checked(dataclasses.replace(call, repack=repack))


def repacked_now(call: Call) -> Call:
    """The same call, on which later changes to its arguments have no effect.

    An error is kept for later, because the group may turn out to have this version of Python.
    """
    if call.repack is None:
        return call
    payload: Future[bytes] = Future()
    try:
        payload.set_result(call.repack())
    except Exception as error:
        payload.set_exception(error)
    return dataclasses.replace(call, repack=payload.result)


def for_python(call: Call, repack: Callable[[], bytes], python: str) -> Call:
    """The call for a group with another version of Python. It holds no bytecode."""
    try:
        return dataclasses.replace(call, payload=repack(), python="")
    except pickler.NoSource as error:
        raise CallRefused(
            f"the client runs Python {PYTHON} and the group runs Python {python}, so functions "
            f"travel as source. But {error}. Run the script again, or move the function into a "
            f"module and import it, or use Python {python}"
        ) from None


def pack_builtin(name: BuiltinCall, *args: Any, timeout: float | None) -> Call:
    """A built-in call to all ranks. `args` must be plain data, which any Python can unpickle."""
    payload = pickler.dumps((released_names.builtin_function(name), args, {}))
    return Call(payload, timeout=timeout, python="", builtin=name.value)


def with_modules(call: Call, modules: Iterable[str]) -> Call:
    """Add those of the caller's own modules that importing `modules` needs."""
    return _checked(dataclasses.replace(call, code=_own_code.zips(modules)))


def _checked(call: Call) -> Call:
    if reason := policy.refusal_reason(call):
        raise CallRefused(reason)
    return call


def unpack(call: Call, result: CallResult) -> Any:
    """A list with each rank's result, or for a call to one rank, its result."""
    if result.kind is not ResultKind.DONE:
        raise error_for(result, call.timeout)
    try:
        values = [pickler.loads(value) for value in result.values]
    except Exception as error:
        raise Error(
            f"the call ran, but its results cannot be unpickled here ({error!r}). Install what "
            "they need, or return plain values, such as tensor.tolist()"
        ) from error
    return values if call.rank is None else values[0]


def error_for(result: CallResult, timeout: float | None = None) -> Exception:
    """The exception that a caller gets for a result other than DONE."""
    match result.kind:
        case ResultKind.RAISED:
            error = RankError(result.message, result.rank, result.traceback)
            with contextlib.suppress(Exception):  # Its class may not be installed here.
                error.__cause__ = pickler.loads(result.values[0])
            return error
        case ResultKind.REFORMED:
            return GroupReformed(result.message)
        case ResultKind.REFUSED:
            return CallRefused(result.message)
        case ResultKind.TIMED_OUT:
            return TimeoutError(f"the call timed out after {timeout:g} s: {result.message}")
        case _:
            return GroupUnavailable(result.message)
