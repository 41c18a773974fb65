"""The type of a time in the status, and its value as Unix time."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


def seconds(text: str | None) -> float:
    """Return the Unix time of a timestamp, or 0 if it is missing."""
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else 0.0
