"""A notebook's cell as it travels to the ranks, and its compiling, which both ends do."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple


class Cell(NamedTuple):
    """The arguments of the built-in call `RUN_CELL`. They travel as a plain tuple."""

    source: str
    #: What tracebacks call it. Cells with the same filename have the same source.
    filename: str
    #: The first and the last of each run of ranks that execute it. Empty for all ranks.
    ranks: Sequence[tuple[int, int]] = ()
    #: Whether the caller has run cells here before, and so believes that their variables exist.
    follows_others: bool = False
    #: Whether a rank that raises first opens a pdb prompt there.
    debug: bool = False


def compile_cell(cell: Cell, future_flags: int = 0) -> tuple[CodeType, CodeType | None]:
    """Return the code of the cell's statements, and of its last expression if that is to be shown.

    Both may use `await`. As in IPython, a semicolon after the expression hides its value.
    """
    flags = future_flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = ast.parse(cell.source, cell.filename)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or _has_semicolon(last, cell.source):
        return compile(tree, cell.filename, "exec", flags, dont_inherit=True), None
    tree.body.pop()
    return (
        compile(tree, cell.filename, "exec", flags, dont_inherit=True),
        compile(ast.Expression(last.value), cell.filename, "eval", flags, dont_inherit=True),
    )


def _has_semicolon(statement: ast.stmt, source: str) -> bool:
    line = source.encode().splitlines()[(statement.end_lineno or 1) - 1]  # Columns count bytes.
    return line[statement.end_col_offset :].lstrip().startswith(b";")
