"""Tells an edit that may change what the libraries do at their import from one that cannot.

The user's files are never preloaded. But they choose the libraries, and set variables for them.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

_SETTING = re.compile(r"environ(?!b?\.get)|putenv|dotenv|sys\.path|sys\.modules|import_module")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def imports_alike(before: bytes, after: bytes) -> bool:
    try:
        old, new = (list(_deciding(ast.parse(source).body)) for source in (before, after))
    except (SyntaxError, ValueError, RecursionError):
        return False
    return old == new


def _deciding(block: Sequence[ast.stmt]) -> Iterator[str]:
    """A block's statements up to its last import or setting, any of which that may depend on."""
    count = max(
        (n for n, each in enumerate(block, 1) if any(map(_sets, ast.walk(each)))), default=0
    )
    for statement in block[:count]:
        if isinstance(statement, _DEFINITIONS):
            yield from _deciding(statement.body)
        else:
            yield ast.dump(statement)


def _sets(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_SETTING.search(ast.unparse(node.func)))
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return bool(_SETTING.search(ast.unparse(node)))
    return isinstance(node, ast.Import | ast.ImportFrom)
