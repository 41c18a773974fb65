"""Sends a cell to the ranks of a role, as source, with the caller's modules that it imports."""

from __future__ import annotations

import hashlib
import re
import sys
import traceback
import warnings
import weakref
from collections.abc import Sequence

from kubecollective.client import packing
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.own_code import imports_in_source
from kubecollective.errors import CallRefused, GroupReformed, RankError
from kubecollective.notebook.output import CellValues, GroupedOutput
from kubecollective_worker.contracts.builtin_calls import BuiltinCall
from kubecollective_worker.contracts.cells import Cell, compile_cell

#: The roles that have run a cell of this process, since it last learnt that they lost their state.
_used: weakref.WeakSet[CallQueue] = weakref.WeakSet()
#: A line such as `!ls`, `%time f()`, `files = !ls`, `pip install einops` or `len?`.
_IPYTHON_LINE = re.compile(r"\s*(([\w, ]+=\s*)?[!%]|pip install |[\w.]+\?+\s*$)")


def run(
    queue: CallQueue,
    source: str,
    number: int,
    *,
    ranks: Sequence[tuple[int, int]] = (),
    timeout: float | None = None,
    debug: bool = False,
) -> CellValues:
    """Run a cell, and print its output. Tracebacks name the cell by its `number`."""
    digest = hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()[:6]
    cell = Cell(source, f"<cell {number}, {digest}>", ranks, queue in _used, debug)
    _check_syntax(cell, queue.python)
    call = packing.pack_builtin(BuiltinCall.RUN_CELL, *cell, timeout=timeout)
    call = packing.with_modules(call, imports_in_source(source, ""))
    try:
        with GroupedOutput() as output:
            values = queue.run(call, output)
    except GroupReformed as error:
        _used.discard(queue)
        raise GroupReformed(
            f"{error}\nThe variables of earlier cells are lost with them: run those cells again."
        ) from None
    except RankError:
        _used.add(queue)
        raise
    _used.add(queue)
    return CellValues(values)


def _check_syntax(cell: Cell, group_python: str) -> None:
    """Refuse a cell that does not compile, unless the group's Python may know newer syntax."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks print them.
            compile_cell(cell)
    except (SyntaxError, ValueError) as error:
        text = "".join(traceback.format_exception_only(error)).rstrip()
        if _IPYTHON_LINE.match(getattr(error, "text", None) or ""):
            text += (
                "\nThe ranks run plain Python, without IPython's ! and % commands. In their place, "
                "use group.install() in another cell, subprocess.run(), or %%time above %%ranks."
            )
        elif not group_python or tuple(map(int, group_python.split("."))) > sys.version_info[:2]:
            return
        raise CallRefused(f"the cell was not run, because it does not compile:\n{text}") from None
