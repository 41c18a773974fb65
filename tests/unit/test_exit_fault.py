"""Whose fault an exit is, from the script's notes, torch's error file and the log."""

import time

import pytest
from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from kubecollective_worker.contracts.heartbeat import Fault, RankExit
from kubecollective_worker.host import exit_notes, rundir
from kubecollective_worker.host.exit_notes import Note
from kubecollective_worker.rank.exit_fault import (
    RECENT_SECONDS,
    explain,
    recent_notes,
    seems_a_victim,
)

GLOO = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711"
STORAGE = "ConnectionResetError: [Errno 104] Connection reset by peer"
EXITING, UNFINISHED = Note(3, Fault.OWN), Note(3, Fault.UNCLEAR)
LOST_PEER, RAISED = Note(1, Fault.PEER, GLOO), Note(2, Fault.OWN, STORAGE)

CASES = {
    "the words of a peer error, from the storage": (42, STORAGE, [], Fault.OWN),
    "a peer error that the script caught": (1, "stopped", [LOST_PEER, EXITING], Fault.PEER),
    "an error of its own, after a peer's": (1, "", [LOST_PEER, RAISED], Fault.PEER),
    "a peer's error, after one of its own": (1, GLOO, [RAISED, Note(4, Fault.PEER)], Fault.OWN),
    "a crash in the exit after a peer error": (139, "", [LOST_PEER], Fault.PEER),
    "a collective that had not finished": (1, "", [UNFINISHED], Fault.UNCLEAR),
    "an error beside an unfinished collective": (1, "", [RAISED, UNFINISHED], Fault.UNCLEAR),
    "a peer error that only the log has": (255, GLOO, [UNFINISHED], Fault.PEER),
    "an abort by NCCL's watchdog": (134, "remote process exited", [], Fault.PEER),
    "a kill, whatever the log says": (137, GLOO, [], Fault.OWN),
    "a timeout": (1, "Timed out after 5 seconds waiting for clients", [], Fault.TIMEOUT),
}


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))


@pytest.mark.parametrize(("code", "log", "notes", "fault"), CASES.values(), ids=CASES)
def test_the_first_note_decides_and_the_log_comes_last(code, log, notes, fault):
    assert explain(RankExit(0, 1, 9.0, code, log_tail=log), notes).fault is fault


@pytest.mark.parametrize(
    ("error", "fault"), [(RuntimeError(GLOO), Fault.PEER), (OSError(STORAGE), Fault.OWN)]
)
def test_torchs_error_file_is_read_until_the_next_attempt(error, fault, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(exit_notes.torch_error_file(3)))
    ErrorHandler().record_exception(error)
    (note,) = recent_notes(3, time.time())
    assert (note.fault, note.error) == (fault, f"{type(error).__name__}: {error}")
    rundir.forget_rank(3)
    assert recent_notes(3, time.time()) == []


@pytest.mark.parametrize("text", ["", "[1]", '{"message": "plain"}', "\xff{"])
def test_an_error_file_in_another_form_is_ignored(text):
    exit_notes.torch_error_file(0).write_text(text, encoding="latin-1")
    assert recent_notes(0, time.time()) == []


def test_an_error_that_the_script_got_over_is_forgotten():
    exit_notes.write(0, [LOST_PEER, EXITING])
    assert recent_notes(0, LOST_PEER.time + RECENT_SECONDS + 1) == [EXITING]


@pytest.mark.parametrize(
    ("notes", "victim"),
    [([RAISED, UNFINISHED], False), ([UNFINISHED], True), ([LOST_PEER], True), ([EXITING], False)],
)
def test_a_script_that_raises_in_the_middle_of_a_collective_is_no_victim(notes, victim):
    assert seems_a_victim(explain(RankExit(0, 1, 9.0, 1), notes)) is victim
