"""Has the coordinator install packages on every pod."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from urllib.parse import quote_plus

from kubecollective.client.coordinator import CoordinatorClient
from kubecollective.errors import InstallFailed
from kubecollective_worker.contracts.packages import INSTALL_PATH, refusal

#: The requirements travel in a URL, and the coordinator reads no longer one.
_MOST_CHARACTERS = 8000


def install(
    coordinator: CoordinatorClient, requirements: Sequence[str], timeout: float
) -> list[str]:
    if not requirements or not all(isinstance(each, str) for each in requirements):
        raise TypeError('install takes one or more strings, as in install("einops", "peft>=0.15")')
    requirements = [each.strip() for each in requirements]
    if why := refusal(requirements):
        raise ValueError(why)
    lines = "\n".join(requirements)
    if len(quote_plus(lines)) > _MOST_CHARACTERS:
        raise ValueError("these requirements are too long for one call. Install them in several")
    try:
        answer = coordinator.request("POST", INSTALL_PATH, "", timeout, {"requirements": lines})
    except TimeoutError as error:
        raise TimeoutError(
            f"the installation was given up, because {error}. It needs a running pod in each role, "
            "and a build from source may need a longer timeout"
        ) from None
    if "failure" in answer:
        raise InstallFailed(answer["failure"])
    if not answer["stored"]:
        warnings.warn(
            "the packages are installed, but the operator has not stored their versions yet. "
            "Until it does, they would be lost with the head pod",
            stacklevel=3,
        )
    return list(answer["pins"])
