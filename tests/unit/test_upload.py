"""`kubectl collective run`: which files are uploaded, and how the copy in a pod is updated."""

import os
import random
import subprocess
import zlib

import pytest

from kubecollective import CallRefused
from kubecollective.plugin.upload import gather
from kubecollective_worker.contracts.builtin_calls import File
from kubecollective_worker.rank.builtin_calls.folder_sync import synchronize


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def listing(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def git(folder, *arguments):
    isolated = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "HOME": os.devnull}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=isolated, text=True)


@pytest.mark.parametrize("seed", range(25))
def test_the_files_sent_are_those_that_git_does_not_ignore(tmp_path, seed):
    rng = random.Random(seed)
    folders = ["", "app/", "app/data/", "app/src/", "app/src/data/"]
    patterns = ["*.log", "!keep.log", "data/", "!data/", "/a.py", "src/*.py", "**/data/*.log"]
    patterns += ["data/*", "!a.py", "src/**", "# a.py", "é *", "!", "trailing\\"]
    patterns += ["[ab].p?  ", "[!k]*.log", "app/**/a.py", "**", "!*/", "d**a", "[", "/*", "\\a.py"]
    names = ["a.py", "b.log", "keep.log", "é x"]
    write(tmp_path, {folder + name: "" for folder in folders for name in names})
    write(tmp_path, {f"{f}.gitignore": "\n".join(rng.sample(patterns, 3)) for f in folders})
    git(tmp_path, "init", "--quiet")
    write(tmp_path, {".git/info/exclude": rng.choice(patterns)})
    for folder in (tmp_path, tmp_path / "app"):
        expected = git(folder, "ls-files", "-z", "--others", "--exclude-standard")
        assert set(gather(folder)) == set(expected.split("\0")[:-1])
        if "\0app/" not in f"\0{expected}":
            break  # The next test is about that.


def test_a_folder_that_its_repository_ignores_can_still_be_sent(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "scratch/a.py": ""})
    assert set(gather(tmp_path / "scratch")) == {"a.py"}


def test_virtualenvs_caches_and_pipes_are_not_sent(tmp_path):
    write(tmp_path, {"env/pyvenv.cfg": "", "__pycache__/a.pyc": "", "a.py": ""})
    os.mkfifo(tmp_path / "pipe")
    assert set(gather(tmp_path)) == {"a.py"}


def test_a_folder_over_the_limit_is_refused_and_its_largest_entry_is_named(tmp_path):
    write(tmp_path, {"a.py": "x", "weights/model.bin": ""})
    os.truncate(tmp_path / "weights/model.bin", 2**36)
    with pytest.raises(CallRefused, match=r"32 MiB.* in weights\. .*\.gitignore"):
        gather(tmp_path)


def test_the_copy_follows_the_folder_and_keeps_what_the_command_wrote(tmp_path):
    mine, copy = tmp_path / "mine", tmp_path / "copy"
    write(mine, {"a.py": "1", "old/b.py": "", "thing": "a file"})
    synchronize(copy, gather(mine))
    write(copy, {"checkpoint": "9", "__pycache__/a.cpython-311.pyc": "", "old/__pycache__/x": ""})
    (mine / "old/b.py").unlink()
    (mine / "thing").unlink()
    write(mine, {"a.py": "2", "thing/now": "a folder"})
    synchronize(copy, gather(mine))
    assert listing(copy) == {"a.py": "2", "thing/now": "a folder", "checkpoint": "9"}
    assert not (copy / "old").exists()


def test_modes_and_links_arrive_and_nothing_is_written_through_a_link(tmp_path):
    mine, copy, outside = tmp_path / "mine", tmp_path / "copy", tmp_path / "outside"
    write(mine, {"go.sh": ""})
    write(outside, {"x": "untouched"})
    (mine / "go.sh").chmod(0o755)
    (mine / "data").symlink_to(outside)
    synchronize(copy, gather(mine))
    assert os.access(copy / "go.sh", os.X_OK)
    assert (copy / "data").readlink() == outside
    (mine / "data").unlink()
    write(mine, {"data/x": "new"})
    synchronize(copy, gather(mine))
    assert (listing(outside), listing(copy / "data")) == ({"x": "untouched"}, {"x": "new"})


def test_a_path_that_leaves_the_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a path inside"):
        synchronize(tmp_path / "copy", {"../x": File(0o100644, zlib.compress(b""))})
    assert listing(tmp_path) == {}
