"""What a rank tells the coordinator once it has verified its process group."""

from __future__ import annotations

from typing import NamedTuple

from kubecollective_worker.contracts.protocol import VerificationReport


class RankVerification(NamedTuple):
    #: What carries its tensors between hosts. That may change from one epoch to the next.
    transports: set[str]
    #: None if it was not asked to measure.
    measured: VerificationReport | None
