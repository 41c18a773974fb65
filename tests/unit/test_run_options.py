"""What `run` makes of its command line and its folder, without a group."""

import os
import stat
import zlib

import pytest
from typer.testing import CliRunner

from kubecollective.plugin.cli import app
from kubecollective.plugin.detached import command_line
from kubecollective_worker.contracts.builtin_calls import File
from kubecollective_worker.rank.builtin_calls.folder_sync import synchronize


@pytest.mark.parametrize("options", ["--pull=a/../../b", "--pull=/a", "--pull=.", "--pull=a -d"])
def test_a_pull_that_cannot_work_is_refused_before_the_run(options):
    result = CliRunner().invoke(app, ["run", "absent", *options.split(), "--", "true"])
    assert (result.exit_code, "--pull" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        ("a\r\nb\t", r"'a\r\nb\t'"),
        ("\x1b[2J\x9b2J\u202e", r"'\x1b[2J\x9b2J\u202e'"),
        ("caf\udce9", r"'caf\udce9'"),
        ("[red] é 学", "'[red] é 学'"),
        ("x" * 100_000, "x" * 192 + "..."),
    ],
    ids=["line ends", "terminal codes", "not UTF-8", "printable", "long"],
)
def test_a_command_is_shown_as_one_printable_line(argument, shown):
    assert command_line(["echo", argument]) == f"echo {shown}"


def test_a_file_that_is_no_longer_sent_stays_if_the_command_has_rewritten_it(tmp_path):
    folder, file = tmp_path / "copy", File(stat.S_IFREG | 0o644, zlib.compress(b"sent"))
    synchronize(folder, {"out/last.pt": file, "out/plot.py": file})
    later = (folder / "out/last.pt").stat().st_mtime + 60
    os.utime(folder / "out/last.pt", (later, later))
    synchronize(folder, {})
    assert os.listdir(folder / "out") == ["last.pt"]
