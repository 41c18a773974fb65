"""Formats the operator's log as JSON lines. A line about a group includes the group's name."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kubecollective_operator.model.timestamps import timestamp

_current_group: ContextVar[tuple[str, str] | None] = ContextVar("group", default=None)


@contextmanager
def for_group(namespace: str, group: str) -> Iterator[None]:
    """Add this group's namespace and name to every line that is logged inside the block."""
    token = _current_group.set((namespace, group))
    try:
        yield
    finally:
        _current_group.reset(token)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created, "milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if group := _current_group.get():
            line["namespace"], line["group"] = group
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    # kopf would write two lines for each event.
    logging.getLogger("kopf").setLevel(max(logging.WARNING, logging.getLogger().level))
