"""Reading a line for a rank's prompt, from input that may be absent, silent or not text."""

import io
import os
import sys

import pytest

from kubecollective.client import keyboard


def test_input_that_is_absent_closed_or_at_its_end_gives_no_line(monkeypatch):
    (closed := io.StringIO()).close()
    for stdin in (None, closed, io.StringIO()):
        monkeypatch.setattr(sys, "stdin", stdin)
        assert keyboard.read_line("", lambda: False) is None


def test_bytes_that_are_not_text_are_named_and_end_no_call(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("c\n".encode("utf-16")), "utf-8"))
    assert keyboard.read_line("", lambda: False) is None
    assert "is not utf-8 text" in capsys.readouterr().err


def test_a_silent_pipe_is_given_up_once_the_line_is_unwanted(monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w") as typing:
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(keyboard.Unwanted):
            keyboard.read_line("", lambda: True)
        print("for the program itself", file=typing, flush=True)
        assert input() == "for the program itself"
