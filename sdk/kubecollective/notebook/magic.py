"""The cell magic `%%ranks`: reads its line, finds the group, and shows errors briefly."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from IPython.core.error import UsageError

from kubecollective.client.call_queue import CallQueue
from kubecollective.client.connecting import connect
from kubecollective.client.group import Group, Role
from kubecollective.errors import Error, GroupUnavailable
from kubecollective.local_group.starting import LocalGroup
from kubecollective.notebook import cells
from kubecollective.notebook.output import CellValues

_RUN_OF_RANKS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def _runs_of_ranks(text: str) -> list[tuple[int, int]]:
    runs = []
    for part in text.split(","):
        found = _RUN_OF_RANKS.fullmatch(part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise argparse.ArgumentTypeError(f"write ranks as in 0 or 0-3,5, not {text!r}")
        runs.append((int(found[1]), int(found[2] or found[1])))
    return runs


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a positive number of seconds, not {text!r}")


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("name")
        self.add_argument("--role")
        self.add_argument("-r", "--ranks", type=_runs_of_ranks, default=())
        self.add_argument("--timeout", type=_seconds)
        self.add_argument("--debug", action="store_true")
        self.add_argument("-n", "--namespace")
        self.add_argument("--context")

    def parse(self, line: str) -> argparse.Namespace:
        try:
            return self.parse_args(shlex.split(line, comments=True))
        except ValueError as error:
            self.error(str(error))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For help, run %%ranks?")


class RanksMagic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        #: The groups that were connected to by name, namespace and context.
        self._connected: dict[tuple[str, str | None, str | None], Group] = {}

    def ranks(self, line: str, cell: str) -> CellValues | None:
        """Run this cell on every rank of a group, in a namespace that lasts and that has `ctx`.

        %%ranks NAME          a variable that holds a Group or a Role, or else a group's name
          --role ROLE         the role, if the group has several
          -r, --ranks 0-3,5   only these ranks
          --timeout SECONDS   interrupt the cell after this long
          --debug             if a rank raises, open a pdb prompt where it did
          -n, --namespace, --context    where to find a group by its name, as for kubectl
        """
        options = _Parser().parse(line)
        # IPython lets a whole cell be indented, and a notebook counts the magic's line as line 1.
        is_indented = cell.lstrip("\r\n").startswith((" ", "\t"))
        source = "\n" + (textwrap.dedent(cell) if is_indented else cell)
        with _short_tracebacks():
            queue = _queue(self._find(options), options.role)
            number = len(self._shell.history_manager.input_hist_raw) - 1
            values = cells.run(
                queue,
                source,
                number,
                ranks=options.ranks,
                timeout=options.timeout,
                debug=options.debug,
            )
        return values or None

    def _find(self, options: argparse.Namespace) -> Group | Role:
        name, variables = options.name, self._shell.user_ns
        is_located = options.namespace is not None or options.context is not None
        if not is_located and (found := _in_variables(name, variables)):
            return found
        key = (name, options.namespace, options.context)
        if key not in self._connected:
            try:
                self._connected[key] = connect(name, options.namespace, context=options.context)
            except GroupUnavailable as error:
                also = "" if is_located else f"no variable {name!r} holds a Group or a Role, and "
                raise GroupUnavailable(f"{also}connecting to that group failed: {error}") from None
        return self._connected[key]


def _in_variables(name: str, variables: Mapping[str, Any]) -> Group | Role | None:
    """The variable of this name, or else a local group, which `connect` would not find.

    IPython keeps earlier results in names such as `_3`, where a group may be long gone.
    """
    if isinstance(found := variables.get(name), Group | Role):
        return found
    for key, value in variables.items():
        if isinstance(value, LocalGroup) and value.name == name and not key.startswith("_"):
            return value
    return None


def _queue(target: Group | Role, role: str | None) -> CallQueue:
    if isinstance(target, Role):
        if role not in (None, target.name):
            raise UsageError(f"that variable holds the role {target.name}: leave out --role")
        return target._queue()
    if role is None and len(target.roles) == 1:
        return target._queue()
    if role not in target.roles:
        raise UsageError(f"choose a role of group {target.name}: --role {'|'.join(target.roles)}")
    return target.role(role)._queue()


@contextlib.contextmanager
def _short_tracebacks() -> Iterator[None]:
    """Have IPython show an error's own text, which has the rank's traceback, and not our frames."""
    try:
        yield
    except (Error, TimeoutError, KeyboardInterrupt) as error:
        text = str(error) or "the cell is interrupted on the ranks too"
        vars(error)["_render_traceback_"] = [f"{type(error).__name__}: {text}"].copy
        raise
