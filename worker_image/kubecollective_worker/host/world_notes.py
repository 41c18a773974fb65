"""The files in which a job's processes tell their agent which worlds they have joined."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence

from kubecollective_worker.host import rundir


def note_world(rank: int, lineage: Sequence[int], difference: str) -> None:
    """Say how a process's world differs from the role's. `lineage` is its pid and its ancestors."""
    with rundir.rank_file(rank, "worlds").open("a") as file:
        file.write(json.dumps([lineage, difference]) + "\n")


def wrong_world(rank: int) -> str:
    """How a world below this rank differs from the role's, if one does.

    A process that has joined the role's world may make others, and so may its children, such as
    those of an inference engine. Its siblings may not: those come from a launcher.
    """
    notes = [json.loads(line) for line in _read("worlds", rank).split("\n")[:-1]]
    right = {lineage[0] for lineage, difference in notes if not difference}
    return next((difference for lineage, difference in notes if right.isdisjoint(lineage)), "")


def note_refusal(rank: int, message: str) -> None:
    """Say why the rank's launcher has not started its script."""
    rundir.rank_file(rank, "refusal").write_text(message)


def refusal(rank: int) -> str:
    return _read("refusal", rank)


def _read(kind: str, rank: int) -> str:
    with contextlib.suppress(OSError):
        return rundir.rank_file(rank, kind).read_text()
    return ""
