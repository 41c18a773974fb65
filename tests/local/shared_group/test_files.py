"""Uploads and downloads through a real coordinator and agent. The pod's files are this host's."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.contracts.text import plain
from kubecollective_worker.host import rundir

PLUGIN = [sys.executable, "-m", "kubecollective.plugin"]


def plugin(*words, cwd):
    return subprocess.run([*PLUGIN, *words], cwd=cwd, capture_output=True, text=True, timeout=60)


def tree(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return path.is_dir() or (path.read_bytes(), status.st_mode, status.st_mtime_ns)

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


@pytest.fixture
def sparse(tmp_path):
    """A file that no test copies to its end."""
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(16 << 30)
    return path


def test_a_folder_comes_back_as_it_was(group, tmp_path):
    (source := tmp_path / "data").joinpath("a/empty").mkdir(parents=True)
    for name in ["a/large", "-rf $(x) 'é'\n", os.fsdecode(b"\xff"), "n" * 255]:
        (source / name).write_bytes(os.urandom(3_000_001 if name == "a/large" else 9))
    (source / "run.sh").touch(0o700)
    (source / "a/latest").symlink_to("../run.sh")
    sent = group.upload(source, to=tmp_path / "in/pod")
    assert sent == kc.Transfer(str(tmp_path / "in/pod"), files=5, size=3_000_028, pods=1)
    for _ in range(2):
        got = group.role("worker").download(sent.path, to=tmp_path / "back", rank=2)
        assert (got.files, got.size) == (5, 3_000_028)
        assert tree(tmp_path / "back") == tree(source)


def test_a_relative_path_is_where_a_call_opens_it(group, tmp_path):
    (tmp_path / "x").write_text("hello")
    working_folder = group.rank(0).run(lambda _: os.getcwd())
    relative = os.path.relpath(tmp_path / "data", working_folder)
    group.upload(tmp_path / "x", to=f"{relative}/")
    assert group.run(lambda _: os.listdir(relative)) == [["x"]] * 3


def test_a_folder_is_not_copied_onto_itself(group, tmp_path):
    with (tmp_path / "log").open("w") as log:
        group.upload(tmp_path, to=tmp_path)
        group.download(tmp_path, to=tmp_path)
        log.write("still this file")
    assert (tmp_path / "log").read_text() == "still this file"


def test_what_would_lead_outside_is_left_out_with_a_warning(group, tmp_path, capsys):
    (source := tmp_path / "data").mkdir()
    (source / "up").symlink_to("..")
    os.mkfifo(source / "pipe")
    for copy in (group.upload, group.download):
        copy(source, to=tmp_path / "copy")
        assert tree(tmp_path / "copy") == {}
        said = capsys.readouterr().err
        assert "outside the folder are left out: up\n" in said
        assert "devices are left out: pipe\n" in said


def test_a_pods_refusal_ends_an_upload_at_once(group, tmp_path, sparse):
    (tmp_path / "in-the-way/sparse").mkdir(parents=True)
    with pytest.raises(kc.Error, match=r"on rank 0, .*sparse is a folder"):
        group.upload(sparse, to=tmp_path / "in-the-way")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("words", [("sparse", "warm:{}/out/old"), ("warm:{}/sparse", "out/old")])
def test_a_broken_transfer_leaves_the_old_file(group, tmp_path, sparse, words, stop):
    (out := tmp_path / "out").mkdir()
    (out / "old").write_text("old")

    agent = group.rank(0).run(lambda _: json.loads((rundir.path() / "agent").read_text()))

    def is_being_written():
        tables = [f"/proc/{pid}/fd" for pid in (process.pid, agent[0][0])]
        return subprocess.run(["find", *tables, "-lname", f"{out}/*"], capture_output=True).stdout

    command = [*PLUGIN, "cp", *(word.format(tmp_path) for word in words)]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(is_being_written, "the copy to begin", interval=0.01)
            process.send_signal(stop)
            assert process.wait(30)
        finally:
            process.kill()
    wait_for(lambda: not is_being_written(), "the copy to end", interval=0.01)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"old": "old"}


def test_cp_reaches_the_folder_in_which_run_works(group, tmp_path):
    (project := tmp_path / "project").mkdir()
    (tmp_path / "input").write_text("hello")
    assert not plugin("cp", "--folder", ".", "../input", "warm:", cwd=project).returncode
    script = 'test "$RANK" != 0 || cp input run-wrote-this'
    assert not plugin("run", "warm", "--", "sh", "-c", script, cwd=project).returncode
    assert "add `--folder .`" in plugin("cp", "warm:run-wrote-this", ".", cwd=project).stderr
    done = plugin("cp", "--folder", ".", "warm:run-wrote-this", ".", "-ojson", cwd=project)
    copy = project / "run-wrote-this"
    assert json.loads(done.stdout) == {"path": str(copy), "files": 1, "size": 5, "pods": 1}
    assert copy.read_text() == "hello"


def test_bad_arguments_say_what_is_wrong(group, tmp_path):
    with pytest.raises(kc.Error, match=r"cannot read .*absent: No such file"):
        group.upload(tmp_path / "absent")
    with pytest.raises(kc.Error, match=r"rank 0 has no .*absent"):
        group.download(tmp_path / "absent", to=tmp_path / "out")
    with pytest.raises(kc.Error, match="no rank 7"):
        group.download(tmp_path, to=tmp_path / "out", rank=7)
    with pytest.raises(kc.Error, match=r"there is no folder .*absent here"):
        group.upload(__file__, folder=tmp_path / "absent")
    assert not list(tmp_path.iterdir())
    assert "exactly one of" in plugin("cp", "a", "b", cwd=tmp_path).stderr


def test_only_a_terminal_gets_a_progress_bar(group, tmp_path):
    (tmp_path / "[red]x").write_bytes(bytes(2 << 20))
    words = ["cp", "[red]x", f"warm:{tmp_path}/copy"]
    piped = plugin(*words, cwd=tmp_path)
    assert (piped.stdout, piped.stderr) == (
        f"Copied 1 file (2 MiB) to {tmp_path}/copy, in 1 pod.\n",
        "",
    )
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as stderr:
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
        subprocess.run(
            [*PLUGIN, *words], cwd=tmp_path, stderr=stderr, env=environment, check=True, timeout=60
        )
        assert re.search(
            r"\[red\]x .* 2\.0/2\.0 MiB", plain(shown.read(4096).decode(errors="replace"))
        )
