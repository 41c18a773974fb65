"""All that the runtime does differently on NCCL, Gloo and `ray`, as one `Backend` object for each.

To add a backend:

- Subclass `base.Backend` in a module here, and list it in `ALL`.
- Add the texts of its peer errors and timeouts to `error_text`.
- Add its name to `Backend` in the SDK's `api/fields.py`, and run `make generate`.
- If it needs GPUs, give it rules like NCCL's in `api/rules.py`. A GPU here is a CUDA device: any
  other kind also needs a counterpart of `cuda`, and of `host/devices.py`.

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
