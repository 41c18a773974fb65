"""The built-in call behind `%%ranks`: runs a notebook's cell in a namespace that lasts.

As in IPython, the namespace is the module `__main__`, so that pickle, dataclasses and `inspect`
find what cells define. It lasts as long as the rank's process, and all clients share it.
"""

from __future__ import annotations
import __future__

import asyncio
import builtins
import contextlib
import functools
import inspect
import io
import linecache
import sys
from collections.abc import Coroutine
from types import CodeType, ModuleType
from typing import Any

from kubecollective_worker.contracts.cells import Cell, compile_cell
from kubecollective_worker.rank import debugger
from kubecollective_worker.rank.context import Context

#: A longer value is cut, so that those of 4,096 ranks fit into one call's results.
_MAX_VALUE_BYTES = 30_000

_namespace = ModuleType("__main__")
#: Keeps the module that started this process alive, once the namespace has taken its place.
_started_by = sys.modules["__main__"]


def run_cell(ctx: Context, *fields: Any) -> str | None:
    """Run a `Cell`, and return the `repr` of its last expression, unless that is None."""
    cell = Cell(*fields)
    variables = vars(_namespace)
    if sys.modules["__main__"] is not _namespace:
        sys.modules["__main__"] = _namespace
        variables["__builtins__"] = builtins
        if cell.follows_others:
            print(
                "The process is new, so the variables of earlier cells are gone.", file=sys.stderr
            )
    variables["ctx"] = ctx
    if (highest := max((last for _, last in cell.ranks), default=0)) >= ctx.world_size:
        raise ValueError(f"there is no rank {highest}: the ranks are 0 to {ctx.world_size - 1}")
    if cell.ranks and not any(first <= ctx.rank <= last for first, last in cell.ranks):
        return None
    # With no time of modification, the entry is never checked against a file.
    lines = io.StringIO(cell.source, newline=None).readlines()
    linecache.cache[cell.filename] = (len(cell.source), None, lines, cell.filename)
    lazy_annotations = variables.get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag * lazy_annotations
    try:
        statements, last = compile_cell(cell, flags)
    except SyntaxError as error:
        raise error.with_traceback(None) from None  # The compiler's frames tell the user nothing.
    with debugger.PostMortem() if cell.debug else contextlib.nullcontext():
        if _awaits(statements) or _awaits(last):
            value = _run_on_loop(_evaluate(statements, last, variables))
        else:
            exec(statements, variables)
            value = eval(last, variables) if last else None
    return None if value is None else _shortened(repr(value))


def _awaits(code: CodeType | None) -> bool:
    return bool(code and code.co_flags & inspect.CO_COROUTINE)


async def _evaluate(statements: CodeType, last: CodeType | None, variables: dict[str, Any]) -> Any:
    for code in filter(None, (statements, last)):
        value = await eval(code, variables) if _awaits(code) else eval(code, variables)
    return value


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all cells, since their variables may hold its tasks and connections."""
    return asyncio.new_event_loop()


def _run_on_loop(cell: Coroutine[Any, Any, Any]) -> Any:
    task = _loop().create_task(cell)
    try:
        _loop().run_until_complete(asyncio.wait([task]))
    finally:
        if task.cancel():  # It was interrupted, and must not go on during a later cell.
            _loop().run_until_complete(asyncio.wait([task]))
    return task.result()


def _shortened(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    if len(data) <= _MAX_VALUE_BYTES:
        return data.decode()
    start = data[:_MAX_VALUE_BYTES].decode(errors="ignore")
    return f"{start}... [the first {len(start):,} of {len(text):,} characters]"
