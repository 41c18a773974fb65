"""The folder of `kubectl collective submit`: its archive, its way into the pods, its unpacking."""

import io
import os
import random
import subprocess
import sys
import tarfile

import pytest

from kubecollective import CallRefused
from kubecollective.local_group import host
from kubecollective.plugin import upload
from kubecollective_worker.contracts.submitted_code import VARIABLE, part_name
from kubecollective_worker.pod.submitted_code import BadArchive, unpack
from kubecollective_worker.rank.builtin_calls.folder_sync import synchronize
from tests.unit import builders
from tests.unit.test_upload import listing, write

CODE = {"secrets": ["b", "a"]}


def packed(folder):
    return upload.archive(folder, upload.gather(folder))


def mounted(folder, archive, size=20):
    """The archive in parts, as the kubelet shows them."""
    (folder / "parts/..data").mkdir(parents=True, exist_ok=True)
    for index, start in enumerate(range(0, len(archive), size)):
        (folder / "parts" / part_name(index)).write_bytes(archive[start : start + size])
    return folder / "parts"


def contents(folder):
    def content(path):
        return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

    return {p.relative_to(folder): (p.lstat().st_mode, content(p)) for p in folder.rglob("*")}


def test_a_pod_gets_what_run_would_give_it(tmp_path):
    mine = tmp_path / "mine"
    odd = ["é $(x)\n.py", os.fsdecode(b"latin-\xe9"), "deep/" * 40 + "x"]
    write(mine, dict.fromkeys(["go.sh", "read-only", "a.log", *odd], "text\r\n"))
    write(mine, {".gitignore": "*.log", "empty": ""})
    write(tmp_path, {"private": "not sent"})
    (mine / "go.sh").chmod(0o755)
    (mine / "read-only").chmod(0o444)
    (mine / "inside").symlink_to("go.sh")
    (mine / "outside").symlink_to(tmp_path / "private")
    unpack(mounted(tmp_path, packed(mine)), tmp_path / "submitted")
    synchronize(tmp_path / "run", upload.gather(mine))
    assert contents(tmp_path / "submitted") == contents(tmp_path / "run")
    assert os.access(tmp_path / "submitted/go.sh", os.X_OK)
    assert (tmp_path / "submitted/outside").is_symlink()


def test_a_restarted_container_keeps_what_the_job_wrote_but_not_half_a_folder(tmp_path):
    write(tmp_path, {"mine/a.py": "1", "code.partial/a.py": "", "code.partial/stale": ""})
    parts = mounted(tmp_path, packed(tmp_path / "mine"))
    unpack(parts, tmp_path / "code")
    write(tmp_path, {"code/checkpoint": "9"})
    unpack(parts, tmp_path / "code")
    assert listing(tmp_path / "code") == {"a.py": "1", "checkpoint": "9"}


@pytest.mark.parametrize("cut", [slice(0), slice(-4), slice(20, None)])
def test_an_archive_that_is_not_whole_gives_no_folder(tmp_path, cut):
    write(tmp_path, {"mine/a.py": "1"})
    with pytest.raises(BadArchive):
        unpack(mounted(tmp_path, packed(tmp_path / "mine")[cut]), tmp_path / "code")
    assert not (tmp_path / "code").exists()


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/x", tarfile.REGTYPE, "")],
        [("{outside}/x", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("link/x", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}/x"), ("link", tarfile.REGTYPE, "")],
        [("link", tarfile.LNKTYPE, "{outside}/x")],
    ],
)
def test_nothing_is_written_outside_the_folder(tmp_path, members):
    write(tmp_path, {"outside/x": "untouched"})
    outside, archive = tmp_path / "outside", io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(outside=outside))
            member.type, member.linkname = kind, target.format(outside=outside)
            tar.addfile(member)
    with pytest.raises(BadArchive):
        unpack(mounted(tmp_path, archive.getvalue()), tmp_path / "code")
    assert listing(outside) == {"x": "untouched"}


def test_a_folder_that_compresses_to_too_much_is_refused_with_its_largest_files(tmp_path):
    write(tmp_path, {"a.py": "x", "zeros": "0" * (10 << 20), "out/model.pt": ""})
    for name, size in {"out/model.pt": 6 << 20, "photo.jpg": 3 << 20}.items():
        (tmp_path / name).write_bytes(random.Random(size).randbytes(size))
    listed = r"out/model\.pt \(6 MiB\), photo\.jpg \(3 MiB\)\. List .*\.gitignore"
    with pytest.raises(CallRefused, match=f"more than the 8 MiB .*: {listed}"):
        packed(tmp_path)


def test_a_huge_file_is_named_without_being_read(tmp_path):
    write(tmp_path, {"a.py": "x", "weights/model.bin": ""})
    os.truncate(tmp_path / "weights/model.bin", 2**36)
    with pytest.raises(CallRefused, match=r"so far: weights/model\.bin \(65536 MiB\)\."):
        packed(tmp_path)


def test_a_container_starts_in_the_folder_or_says_that_it_has_none(tmp_path):
    def start(name, archive):
        parts, run = mounted(tmp_path / name, archive), tmp_path / name / "run"
        script = (
            "import os; from kubecollective_worker.pod import entry; "
            "entry.enter_submitted_code(); print(os.listdir())"
        )
        variables = os.environ | {VARIABLE: str(parts), "KUBECOLLECTIVE_RUN_DIR": str(run)}
        return subprocess.run(
            [sys.executable, "-c", script], env=variables, capture_output=True, text=True
        )

    write(tmp_path, {"mine/a.py": "1"})
    assert start("whole", packed(tmp_path / "mine")).stdout == "['a.py']\n"
    broken = start("broken", b"no archive")
    assert (broken.returncode, "Submit the job again" in broken.stderr) == (os.EX_CONFIG, True)


def test_every_pod_but_the_head_mounts_the_parts_in_their_order():
    head, *others = builders.pods(builders.JOB, builders.ROLLOUT, cpuPods={}, code=CODE)
    assert head == builders.pods(builders.JOB, builders.ROLLOUT, cpuPods={})[0]
    assert len(others) == 3
    for pod in others:
        (container,), volume = pod["containers"], pod["volumes"][-1]
        mount = {"name": volume["name"], "mountPath": builders.env(container)[VARIABLE]}
        assert mount | {"readOnly": True} in container["volumeMounts"]
        secrets = [source["secret"] for source in volume["projected"]["sources"]]
        paths = [(secret["name"], secret["items"][0]["path"]) for secret in secrets]
        assert paths == [("b", part_name(0)), ("a", part_name(1))]


def test_a_local_group_ignores_the_field_and_says_so():
    spec, warning = host.adapt_spec(builders.spec(code=CODE))
    assert (spec, warning.endswith(": spec.code")) == (builders.spec(), True)
