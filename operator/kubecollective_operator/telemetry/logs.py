"""The operator's log. Each line that is about a group carries that group's name."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kubecollective_operator.model.timestamps import timestamp

_subject: ContextVar[tuple[str, str] | None] = ContextVar("subject", default=None)


@contextmanager
def about(namespace: str, group: str) -> Iterator[None]:
    token = _subject.set((namespace, group))
    try:
        yield
    finally:
        _subject.reset(token)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created, "milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if subject := _subject.get():
            line["namespace"], line["group"] = subject
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    # kopf would write two lines for each event.
    logging.getLogger("kopf").setLevel(max(logging.WARNING, logging.getLogger().level))
