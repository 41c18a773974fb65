"""Finds the source of a function's bytecode, so that another version of Python can compile it.

Source counts only if compiling it here gives that very bytecode. So a file that was edited after
the function was defined, or the wrong one of two lambdas on a line, is never sent. The source is
only compiled and never run: defaults, globals and closures travel as values, as with bytecode.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import io
import linecache
import symtable
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from kubecollective_worker.contracts.calls import PYTHON

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
#: The definitions around a function, outermost first. Each is "def" or "class", and its name.
_Scopes = tuple[tuple[str, str], ...]


class Source(NamedTuple):
    """One function's text, and all that the compiler needs to know of its surroundings."""

    name: str
    filename: str
    #: One line that makes the rest a valid statement, and then the function in its own columns.
    text: str
    first_line: int
    scopes: _Scopes
    free_variables: tuple[str, ...]
    future_flags: int
    optimize: int


#: For each function that came from another Python, and each inside it, the source that it came in.
_received: weakref.WeakKeyDictionary[CodeType, Source] = weakref.WeakKeyDictionary()


def find(code: CodeType) -> Source | None:
    """Return the source of this bytecode, or None if there is none that provably is."""
    filename, within = code.co_filename, _received.get(code)
    if source := _search(code, filename, within):
        return source
    # The file may have been edited and run again, as with `%run`, since its lines were cached.
    linecache.checkcache(filename)
    _search.cache_clear()
    return _search(code, filename, within)


def load(*fields: object) -> CodeType:
    """Compile a `Source` from another Python. Pickles name this function, so it must not move."""
    source = Source._make(fields)
    try:
        code = _compile(source)
    except SyntaxError as error:
        raise SyntaxError(
            f"the function {source.name} ({source.filename}, line {source.first_line}) is not "
            f"valid in Python {PYTHON}: {error.msg}"
        ) from None
    if code.co_freevars != source.free_variables:
        raise TypeError(
            f"the function {source.name} has another closure in Python {PYTHON}. Move it into a "
            "module, and import it"
        )
    _remember(code, source)
    return code


def _remember(code: CodeType, source: Source) -> None:
    _received[code] = source
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _remember(constant, source)


@functools.lru_cache(maxsize=1024)
def _search(code: CodeType, filename: str, within: Source | None) -> Source | None:
    """Look `within` the function that brought this one, or else in the file."""
    if within:
        lines = io.StringIO(within.text).readlines()
        offset, outer, optimize = within.first_line - 2, within.scopes, within.optimize
    else:
        lines = linecache.getlines(filename)
        offset, outer, optimize = 0, (), sys.flags.optimize
    try:
        tree, imported = _parse("".join(lines))
    except (SyntaxError, ValueError):
        return None
    flags = code.co_flags & __future__.annotations.compiler_flag
    for node, scopes in _functions(tree, outer):
        name = getattr(node, "name", "<lambda>")
        start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if (name, offset + start) != (code.co_name, code.co_firstlineno):
            continue
        text = _text(node, lines[start - 1 : node.end_lineno])
        source = Source(
            name, filename, text, code.co_firstlineno, scopes, code.co_freevars, flags, optimize
        )
        # A method of a name that the file imports is called with other instructions. IPython
        # compiles each statement alone, so there no name counts as imported.
        if _compiles_to(code, source, imported) or _compiles_to(code, source, ()):
            return source
    return None


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> tuple[ast.Module, tuple[str, ...]]:
    """Return a file's tree, and the names that it imports at its top level."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        try:
            symbols = symtable.symtable(text, "", "exec").get_symbols()
        except SyntaxError:  # A notebook's cell may have an `await` outside any function.
            symbols = []
    return tree, tuple(symbol.get_name() for symbol in symbols if symbol.is_imported())


def _functions(node: ast.AST, scopes: _Scopes) -> Iterator[tuple[_Function, _Scopes]]:
    inside = scopes
    body: list[ast.AST] = []
    if isinstance(node, _Function):
        yield node, scopes
    if isinstance(node, _Function | ast.ClassDef):
        kind = "class" if isinstance(node, ast.ClassDef) else "def"
        inside = (*scopes, (kind, getattr(node, "name", "<lambda>")))
        body = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, inside if child in body else scopes)


def _text(node: _Function, lines: Sequence[str]) -> str:
    if not isinstance(node, ast.Lambda):
        return ("if True:\n" if node.col_offset else "\n") + "".join(lines)
    encoded = [line.encode() for line in lines]  # Columns count bytes.
    encoded[-1] = encoded[-1][: node.end_col_offset]
    encoded[0] = b" " * node.col_offset + encoded[0][node.col_offset :]
    return f"(\n{b''.join(encoded).decode()})"


def _compiles_to(code: CodeType, source: Source, imported: tuple[str, ...]) -> bool:
    try:
        compiled = _compile(source, imported)
    except (SyntaxError, ValueError):
        return False
    # That flag differs for a lambda in a comprehension, and has no effect.
    same_flags = (compiled.co_flags ^ code.co_flags) & ~inspect.CO_NESTED == 0
    return same_flags and compiled.replace(co_flags=code.co_flags) == code


@functools.lru_cache(maxsize=1024)
def _compile(source: Source, imported: tuple[str, ...] = ()) -> CodeType:
    """Compile the function inside empty copies of the definitions that were around it.

    They give it its qualified name, its private names and its free variables.
    """
    scopes = source.scopes
    if source.free_variables and not scopes:
        scopes = (("def", "<comprehension>"),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its author saw them when it was first compiled.
        (statement,) = ast.increment_lineno(ast.parse(source.text), source.first_line - 2).body
        if isinstance(statement, ast.If):
            (statement,) = statement.body
        for kind, name in reversed(scopes):
            parameters = ", ".join(source.free_variables) if kind == "def" else ""
            (outer,) = ast.parse(f"{kind} _({parameters}): pass").body
            assert isinstance(outer, ast.FunctionDef | ast.ClassDef)
            outer.name, outer.body, statement = name, [statement], outer
        module = ast.parse("".join(f"import {name}\n" for name in imported))
        module.body.append(statement)
        code: CodeType = compile(
            module, source.filename, "exec", source.future_flags, True, source.optimize
        )
    # A definition is compiled after its decorators and defaults, and inside its type parameters.
    for name in (*(name for _, name in scopes), source.name):
        code = _last_code_in(code)
        if code.co_name != name:
            code = _last_code_in(code)
    return code


def _last_code_in(code: CodeType) -> CodeType:
    for constant in reversed(code.co_consts):
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            return constant
    raise ValueError(f"{code.co_name} defines no function")
