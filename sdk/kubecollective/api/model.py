"""The base class of every API model: snake_case in Python, camelCase in JSON.

A field's docstring is its description in `kubectl explain` and in the API reference. Unknown fields
are ignored, so that an older client or operator can read what a newer one stored.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        frozen=True,
        extra="ignore",
        use_attribute_docstrings=True,
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that the API server takes, without the fields that are None."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
