"""The limits and field types that the parts of the spec share."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from kubecollective_worker.contracts.packages import MAX_REQUIREMENT_LENGTH

MAX_RANKS = 4096
MAX_ROLES = 16
MAX_SPARES = 64
MAX_LABELS = 64
MAX_LINKS = 16
MAX_LINK_MEMBERS = 8
MAX_LISTED_RANKS = 64
QUANTITY = "([0-9]+([.][0-9]+)?)([kMGT]|[KMGT]i)?"
MAX_INT32 = 2**31 - 1


def _shaped_like(kind: str) -> Any:
    """Mark a plain dict that the CRD checks against Kubernetes' own schema of that name."""
    return Field(json_schema_extra={"x-shaped-like": kind})


def amount(quantity: object) -> int:
    """A quantity such as `64Gi` as a number, or 0 if it is none."""
    found = re.fullmatch(QUANTITY, str(quantity))
    if found is None:
        return 0
    number, _, prefix = found.groups(default="")
    base = 1024 if prefix.endswith("i") else 1000
    power = "KMGT".index(prefix[0].upper()) + 1 if prefix else 0
    return round(float(number) * math.pow(base, power))


Backend = Literal["nccl", "gloo", "ray"]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[int, Field(ge=1, le=MAX_INT32)]
LabelKey = Annotated[str, Field(max_length=317)]
LabelValue = Annotated[str, Field(max_length=63)]
PipRequirement = Annotated[str, Field(max_length=MAX_REQUIREMENT_LENGTH)]
EnvVar = Annotated[dict[str, Any], _shaped_like("EnvVar")]
EnvSource = Annotated[dict[str, Any], _shaped_like("EnvFromSource")]
SecretName = Annotated[dict[str, Any], _shaped_like("LocalObjectReference")]
PodTemplate = Annotated[dict[str, Any], _shaped_like("PodTemplateSpec")]
Resources = Annotated[dict[str, Any], _shaped_like("ResourceRequirements")]
Toleration = Annotated[dict[str, Any], _shaped_like("Toleration")]
