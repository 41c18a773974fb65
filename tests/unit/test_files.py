"""Reading, writing and merging the files of a transfer, on a real file system."""

import io
import os
from pathlib import Path

import pytest

from kubecollective.client import download_plan
from kubecollective.errors import Error
from kubecollective_worker.contracts.tunnels import CHUNK_BYTES, Refused
from kubecollective_worker.host.files import source, stream
from kubecollective_worker.host.files.source import FILE, FOLDER, LINK, Entry
from kubecollective_worker.host.files.target import Target, own_name, place, stays_inside

ROOT = Entry("", FOLDER)


@pytest.fixture
def target(tmp_path):
    target = Target(tmp_path / "in")
    target.folder("")
    target.folder("a")
    return target


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def write_all(data, path):
    target, receive = Target(path), io.BytesIO(data).read
    for entry in stream.read_list(receive):
        stream.write_entry(target, entry["name"], entry, receive)


@pytest.mark.parametrize(
    ("given", "to", "is_folder", "expected"),
    [
        ("data/", "data", True, "data"),
        ("data", "there/", True, "there"),
        ("x/data", ".", True, "data"),
        (".", ".", True, "."),
        ("..", "./", True, "."),
        ("x/f", "g", False, "g"),
        ("x/f", "new/", False, "new/f"),
        ("x/f", "there", False, "there/f"),
        ("x/f", "link", False, "there/f"),
    ],
)
def test_where_a_copy_goes(tmp_path, given, to, is_folder, expected):
    (tmp_path / "there").mkdir()
    (tmp_path / "link").symlink_to("there")
    assert place(tmp_path, to, own_name(given), is_folder) == tmp_path / expected


@pytest.mark.parametrize(
    "name", ["..", "../x", "a/../../x", "/x", "{}/x", "a/", "a/.", "b/x", "\0"]
)
def test_a_name_cannot_lead_outside(tmp_path, target, name):
    name = name.format(tmp_path)
    with pytest.raises(Refused, match="not a path inside"):
        target.file(name, 0o644, 0, [b"x"])
    with pytest.raises(Refused, match="not a path inside"):
        target.folder(name)
    assert not files_below(tmp_path)


def test_nothing_is_written_through_a_link(tmp_path, target):
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "in/out").symlink_to(tmp_path)
    (tmp_path / "in/file").symlink_to(tmp_path / "kept")
    with pytest.raises(Refused, match="is a link"):
        target.folder("out")
    with pytest.raises(Refused, match="not a path inside"):
        target.file("out/kept", 0o644, 0, [b"new"])
    target.file("file", 0o6755, 0, [b"new"])
    assert (tmp_path / "kept").read_text() == "kept"
    assert (tmp_path / "in/file").lstat().st_mode & 0o7700 == 0o700


@pytest.mark.parametrize(
    ("name", "link", "inside"),
    [
        ("x", "a/b", True),
        ("a/x", "../b", True),
        ("x", "../b", False),
        ("x", "/b", False),
        ("a/x", "b/../c", False),
    ],
)
def test_only_links_that_stay_inside_are_made(tmp_path, target, name, link, inside):
    assert stays_inside(name, link) == inside
    if inside:
        target.link(name, link)
        assert os.readlink(tmp_path / "in" / name) == link
    else:
        with pytest.raises(Refused, match="points outside"):
            target.link(name, link)


def test_a_pipe_is_not_replaced(tmp_path, target):
    os.mkfifo(tmp_path / "in/pipe")
    with pytest.raises(Refused, match="a pipe"):
        target.file("pipe", 0o644, 0, [])


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_stream_that_breaks_anywhere_leaves_whole_files(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    (tmp_path / "new").write_text("the new text")
    (copy := tmp_path / "copy").write_text("old")
    data = b"".join(stream.encode_files(tmp_path / "new", source.walk(tmp_path / "new")))
    seen = set()
    for length in range(len(data)):
        with pytest.raises(ConnectionError):
            write_all(data[:length], copy)
        seen.add(copy.read_text())
        assert files_below(tmp_path) == ["copy", "new"]
    assert seen == {"old", "the new text"}


def test_files_may_grow_and_vanish_but_not_shrink(tmp_path):
    (root := tmp_path / "root").mkdir()
    (log := root / "log").write_bytes(bytes(2 * CHUNK_BYTES))
    (root / "gone").touch()
    entries = list(source.walk(root))
    (root / "gone").unlink()
    grown = stream.encode_files(root, entries, lambda _: os.truncate(log, 3 * CHUNK_BYTES))
    write_all(b"".join(grown), tmp_path / "copy")
    assert files_below(tmp_path / "copy") == ["log"]
    assert Path(tmp_path, "copy/log").stat().st_size == 2 * CHUNK_BYTES
    with pytest.raises(Refused, match="became shorter"):
        list(stream.encode_files(root, entries, lambda _: os.truncate(log, 0)))


def planned(listings, digests):
    return [(copy.rank, copy.name) for copy in download_plan.plan(listings, digests, "out.pt")]


def test_pods_are_merged_and_no_content_is_lost():
    same, log = Entry("same", FILE, 5), Entry("log.txt", FILE, 5)
    listings = {
        0: [ROOT, same, log, Entry("shard-0", FILE, 5), Entry("latest", LINK, link="shard-0")],
        2: [ROOT, same, log, Entry("shard-1", FILE, 5), Entry("latest", LINK, link="shard-1")],
        4: [ROOT, Entry("log.txt", FILE, 6)],
    }
    assert download_plan.to_compare(listings) == {0: [same, log], 2: [same, log]}
    digests = {(0, "same"): "a", (2, "same"): "a", (0, "log.txt"): "b", (2, "log.txt"): "c"}
    assert planned(listings, digests) == [
        *((0, name) for name in ["", "same", "log.txt", "shard-0", "latest"]),
        *((2, name) for name in ["log.rank-2.txt", "shard-1", "latest.rank-2"]),
        (4, "log.rank-4.txt"),
    ]


def test_a_single_file_that_differs_is_named_for_its_rank():
    listings = {0: [Entry("", FILE, 1)], 1: [Entry("", FILE, 2)]}
    assert planned(listings, {}) == [(0, "out.pt"), (1, "out.rank-1.pt")]


@pytest.mark.parametrize(
    "second", [[Entry("x", FOLDER)], [Entry("x", FILE, 2), Entry("x.rank-1", FILE, 3)]]
)
def test_pods_that_cannot_be_merged_are_refused(second):
    with pytest.raises(Error, match="one rank at a time"):
        planned({0: [ROOT, Entry("x", FILE, 1)], 1: [ROOT, *second]}, {})
