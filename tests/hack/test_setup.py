"""The pins, the cache, and the rule that CI skips nothing on the cluster."""

import os
import re
import subprocess
import sys

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hack import bootstrap, paths, tools
from hack.errors import SetupError
from hack.once import cached


def pins(lock):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", lock.read_text(), re.MULTILINE))


def test_the_locks_satisfy_pyproject():
    settings = tomllib.loads(bootstrap.PROJECT.read_text())
    base, extras = settings["project"]["dependencies"], settings["project"]["optional-dependencies"]
    development = [*extras["worker"], *settings["dependency-groups"]["dev"]]
    for lock, wanted in (
        (bootstrap.OPERATOR_LOCK, [*base, *extras["operator"]]),
        (bootstrap.LOCK, [*base, *extras["operator"], *development]),
    ):
        for requirement in map(Requirement, wanted):
            pinned = pins(lock).get(canonicalize_name(requirement.name))
            assert pinned and pinned in requirement.specifier, f"{requirement}: run `make lock`"


def test_the_images_have_the_versions_that_the_tests_run_on():
    dockerfile = (paths.ROOT / "worker_image" / "Dockerfile").read_text()
    worker = re.findall(r"^ARG (?!CUDA_)(\w+)_VERSION=(\S+)", dockerfile, re.MULTILINE)
    assert {name for name, _ in worker} == {"NUMPY", "RAY", "TORCH", "UV"}
    in_images = {(name.lower(), v) for name, v in worker} | pins(bootstrap.OPERATOR_LOCK).items()
    tested = set(re.findall(r"^([\w.-]+)==(\S+)", bootstrap.LOCK.read_text(), re.MULTILINE))
    assert in_images <= tested


@pytest.mark.parametrize("lock", [bootstrap.LOCK, bootstrap.OPERATOR_LOCK])
def test_a_lock_holds_only_pins_and_hashes(lock):
    allowed = re.compile(r"[\w.-]+==[^/]+ \\|    --hash=sha256:\w{64}( \\)?")
    assert [line for line in lock.read_text().splitlines() if not allowed.fullmatch(line)] == []


def test_an_interrupted_install_starts_again_and_a_finished_one_does_not(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECOLLECTIVE_CACHE", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("tool", "Installing", interrupted)
    cached("tool", "Installing", lambda folder: (folder / "whole").touch())
    folder = cached("tool", "Installing", interrupted)
    assert [path.name for path in folder.glob("[!.]*")] == ["whole"]


def test_what_cannot_be_installed_is_named_in_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tools, "SYSTEM_PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"\AInstall iproute2, iptables, then try again.*\Z"):
        tools.require(ip="iproute2", iptables="iptables")


@pytest.mark.parametrize(
    ("folder", "skip", "ci", "passes"),
    [
        ("e2e", "def test(): pytest.skip()", "true", False),
        ("apiserver", "pytest.skip(allow_module_level=True)", "true", False),
        ("e2e", "def test(): pytest.skip()", "", True),
        ("unit", "def test(): pytest.skip()", "true", True),
    ],
)
def test_in_ci_a_test_on_the_cluster_cannot_be_skipped(tmp_path, folder, skip, ci, passes):
    (tmp_path / "conftest.py").write_text((paths.ROOT / "tests/conftest.py").read_text())
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "test_any.py").write_text(f"import pytest\n{skip}\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", str(tmp_path)],
        cwd=paths.ROOT,
        env={**os.environ, "CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == passes
    assert ("may not be skipped" in done.stdout) != passes
