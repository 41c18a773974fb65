"""All that differs between NCCL, Gloo and `ray`, as one `Backend` object for each.

To add a backend, subclass `base.Backend` in a module here and list it in `ALL`. Then add its error
texts to `error_text`, and its name to the `backend` field in `kubecollective/api/spec.py`.

The head needs no torch, so this package imports it only inside the methods that ranks call.
"""

from __future__ import annotations

from kubecollective_worker.backends.base import Backend
from kubecollective_worker.backends.gloo import Gloo
from kubecollective_worker.backends.nccl import Nccl
from kubecollective_worker.backends.ray import Ray

__all__ = ["ALL", "NAMES", "Backend", "named"]

ALL: tuple[Backend, ...] = (Gloo(), Nccl(), Ray())
NAMES = tuple(backend.name for backend in ALL)


def named(name: str) -> Backend:
    return ALL[NAMES.index(name)]
