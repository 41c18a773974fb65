"""Decides whether a process ended by its own fault, or only because a peer had failed.

What the script noted as it failed decides, and so does torch's error file. The log is the last
resort, for a process that ran no more Python, as when NCCL's watchdog aborts it.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from kubecollective_worker.backends import error_text
from kubecollective_worker.contracts.heartbeat import Fault, RankExit
from kubecollective_worker.host import exit_notes
from kubecollective_worker.host.exit_notes import Note

#: A script that has run on for longer than this after an error has got over it.
RECENT_SECONDS = 60.0
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)


def recent_notes(rank: int, now: float) -> list[Note]:
    """What the rank's script has noted lately, with torch's error file, in order of time."""
    notes = exit_notes.read(rank)
    if recorded := exit_notes.read_torch_error(rank):
        when, error, traceback = recorded
        notes.append(Note(when, error_text.fault(f"{traceback}\n{error}"), error))
    return sorted(note for note in notes if now - note.time < RECENT_SECONDS)


def explain(exit: RankExit, notes: Sequence[Note] = ()) -> RankExit:
    """Fill in whose fault the exit is, and when and with which exception the failure began."""
    return replace(
        exit,
        fault=_fault(exit, notes),
        began=notes[0].time if notes else None,
        error=next((note.error for note in notes if note.error), ""),
    )


def seems_a_victim(exit: RankExit) -> bool:
    """Where one must choose: an exception of its own outweighs a collective that it left."""
    return exit.fault.of_peer or (exit.fault is Fault.UNCLEAR and not exit.error)


def _fault(exit: RankExit, notes: Sequence[Note]) -> Fault:
    if exit.frozen or exit.out_of_memory or exit.subreaper_killed:
        return Fault.OWN
    unclear = any(note.fault is Fault.UNCLEAR for note in notes)
    if first := next((note for note in notes if note.error or note.fault.of_peer), None):
        # An error of its own, with a collective unfinished, may follow one that the script caught.
        return Fault.UNCLEAR if unclear and first.fault is Fault.OWN else first.fault
    if _killed(exit) or error_text.SIZE_MISMATCH.search(exit.log_tail):
        return Fault.OWN
    logged = error_text.fault(exit.log_tail)
    return Fault.UNCLEAR if unclear and logged is Fault.OWN else logged


def _killed(exit: RankExit) -> bool:
    """Whether it ended in a way that no backend chooses. They raise an exception, or abort."""
    if exit.code is None:
        return _FATAL.findall(exit.log_tail) != ["Aborted"]
    return exit.signal not in (None, signal.SIGABRT)
