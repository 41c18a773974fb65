"""A pod's installation with the real uv and pip, on top of a small image that the test makes."""

import asyncio
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from hack import paths
from kubecollective_worker.agent.packages.pod import PodPackages
from kubecollective_worker.agent.packages.settings import Settings
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.host import package_folders, rundir
from tests.package_index import served, wheel

CREDENTIALS = "reader:s3cret"
RAY_UTIL = """
def register_serializer(kind, *, serializer, deserializer):
    try:
        import arrow
    except ModuleNotFoundError:
        pass
"""
both = pytest.mark.parametrize("tool", ["uv", "pip"])


class Pod:
    """Its image has a small Ray and torch, which no index has, and the installers given."""

    def __init__(self, folder, monkeypatch, index, *tools):
        self.prefix, self.wheels = folder / "image", folder / "wheels"
        venv.create(self.prefix, symlinks=True)
        (site,) = self.prefix.glob("lib/*/site-packages")
        for name, version, fields in [
            ("torch", "2.9.0+cpu", {"requires": ["nccl==1", "numbers2", "left-out"]}),
            ("ray", "2.50", {"requires": ["arrow; extra == 'data'"], "extras": ["data"]}),
            ("nccl", "1", {}),
            ("numbers2", "1", {}),
        ]:
            zipfile.ZipFile(wheel(folder, name, version, **fields)).extractall(site)
        (site / "torch/__init__.py").write_text("import numbers2\n")
        (site / "ray/util.py").write_text(RAY_UTIL)
        (site / "packaging").symlink_to(package_folder("packaging"))
        if "pip" in tools:
            (site / "pip").symlink_to(package_folder("pip"))
        if "uv" in tools:
            (self.prefix / "bin/uv").symlink_to(Path(sysconfig.get_path("scripts"), "uv"))
        self.environment = {
            "PATH": str(self.prefix / "bin"),
            "HOME": str(folder / "home"),
            "PYTHONPATH": str(paths.ROOT / "worker_image"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"http://{CREDENTIALS}@{index.address}/simple",
            "PIP_RETRIES": "0",
            "UV_NO_CONFIG": "1",
            "HTTPS_PROXY": f"http://{index.address}",
        }
        monkeypatch.setattr(sys, "executable", str(self.prefix / "bin/python"))
        monkeypatch.setenv(rundir.VARIABLE, str(folder / "run"))
        self.packages = PodPackages()

    def resolve(self, *requirements, prefer=()):
        rundir.save_container_environment(self.environment)
        return asyncio.run(self.packages.resolve(requirements, prefer))

    def failure(self, *requirements):
        with pytest.raises(FormationError) as raised:
            self.resolve(*requirements)
        left = [each.name for each in package_folders.root().iterdir()]
        assert all(name.endswith("-cache") for name in left), left
        return str(raised.value)

    def install_again(self, pins):
        """As a pod that replaces this one does."""
        shutil.rmtree(package_folders.root())
        asyncio.run(self.packages.stage(pins))
        return self.packages.switch(pins)

    def output(self, *argv):
        environment = self.environment | package_folders.for_command(self.environment)
        return subprocess.check_output(argv, env=environment, text=True).strip()

    def files(self):
        found = (file for file in self.prefix.rglob("*") if "__pycache__" not in file.parts)
        return {file: file.is_file() and file.stat().st_size for file in found}


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


@pytest.fixture
def index(tmp_path):
    (tmp_path / "wheels").mkdir()
    with served(tmp_path / "wheels", CREDENTIALS) as server:
        yield server
    assert not [path for path in server.paths if path.endswith(":443")], "it left the user's index"


@pytest.fixture
def pod_with(tmp_path, monkeypatch, index):
    return lambda *tools: Pod(tmp_path, monkeypatch, index, *tools)


@both
def test_it_adds_only_what_the_image_lacks_and_a_later_pod_gets_the_same(pod_with, tool, tmp_path):
    pod = pod_with(tool)
    wheel(pod.wheels, "tool", "1.0", requires=["torch>=2", "ray[data]", "numbers2>=2"])
    for name, version in [("arrow", "1"), ("numbers2", "2"), ("nccl", "2"), ("torch", "3")]:
        wheel(pod.wheels, name, version)
    elsewhere = {"PIP_USER": "1", "PIP_TARGET": str(tmp_path / "home"), "UV_SYSTEM_PYTHON": "1"}
    pod.environment |= elsewhere
    image = pod.files()

    pins = pod.resolve("Tool")
    assert pins == ("arrow==1", "numbers2==2", "tool==1.0")
    assert package_folders.for_command(pod.environment) == {}, "it is staged, and not in force"
    wheel(pod.wheels, "tool", "2.0")
    assert pod.install_again(pins), "torch imports numbers2, so a standby is outdated"
    assert pod.output("tool") == "1.0"
    assert pod.output("python", "-c", "import numbers2; print(numbers2.VERSION)") == "2"
    assert pod.files() == image
    assert not (tmp_path / "home").exists()


@both
def test_a_package_that_needs_another_torch_fails_in_words_that_say_so(pod_with, tool):
    pod = pod_with(tool)
    wheel(pod.wheels, "vision", "1", requires=["torch==3"])
    wheel(pod.wheels, "torch", "3")
    failure = pod.failure("vision")
    assert failure.startswith(f"{tool} ended with 1\n")
    assert " on torch==3" in failure
    assert "keeps its image's torch 2.9.0+cpu. Ray and torch are never replaced" in failure
    assert "s3cret" not in failure


@both
def test_a_url_is_pinned_and_installed_again(pod_with, tool):
    pod = pod_with(tool)
    file = wheel(pod.wheels, "own", "1")
    (pin,) = pod.resolve(f"own @ {file.as_uri()}")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    assert pin.removesuffix(f"#sha256={digest}") == f"own @ {file.as_uri()}"
    assert not pod.install_again((pin,))
    assert pod.output("own") == "1"


@both
def test_a_package_without_a_wheel_is_built(pod_with, tool, tmp_path):
    pod = pod_with(tool)
    built = wheel(tmp_path, "own", "1")
    backend = f"""
import math, os, shutil
def build_wheel(folder, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy({str(built)!r}, folder))
"""
    wheel(pod.wheels, "backend", "1", files={"backend.py": backend})
    (source := tmp_path / "own-1").mkdir()
    settings = '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'
    (source / "pyproject.toml").write_text(settings)
    archive = shutil.make_archive(source, "gztar", tmp_path, source.name)
    pod.packages.switch(pod.resolve(f"own @ file://{archive}"))
    assert pod.output("own") == "1"


def test_nothing_that_torch_has_pinned_is_replaced_either(pod_with):
    pod = pod_with("uv")
    wheel(pod.wheels, "nccl", "2")
    assert "Ray and torch are never replaced" in pod.failure("nccl==2")


def test_a_torch_under_another_name_or_one_that_no_longer_imports_is_refused(pod_with):
    pod = pod_with("uv")
    wheel(pod.wheels, "torch-fork", "1", files={"torch/__init__.py": ""})
    wheel(pod.wheels, "numbers2", "2", files={"numbers2.py": "raise OSError('wrong ABI')"})
    assert "brings a torch of its own" in pod.failure("torch-fork")
    failure = pod.failure("numbers2==2")
    assert "no rank could start" in failure and "OSError: wrong ABI" in failure
    wheel(pod.wheels, "arrow", "1", files={"arrow.py": "raise ImportError('needs numbers2 3')"})
    assert "ImportError: needs numbers2 3" in pod.failure("arrow"), "though it replaces nothing"


def test_earlier_versions_stay_unless_a_requirement_needs_others(pod_with):
    pod = pod_with("uv")
    for name in "ab":
        wheel(pod.wheels, name, "1"), wheel(pod.wheels, name, "2")
    wheel(pod.wheels, "c", "1", requires=["a>=2"])
    assert pod.resolve("a", "b>=2", prefer=["a==1", "b==1"]) == ("a==1", "b==2")
    assert pod.resolve("a", "c", prefer=["a==1", "b==1"]) == ("a==2", "c==1")
    assert pod.resolve("torch", "a; python_version < '3'", prefer=["a==1"]) == ()


def test_a_backport_does_not_hide_the_standard_library(pod_with):
    pod = pod_with("uv")
    wheel(pod.wheels, "backport", "1", files={"dataclasses.py": "raise SystemExit(1)"})
    pod.packages.switch(pod.resolve("backport"))
    assert pod.output("python", "-c", "import dataclasses; print('ok')") == "ok"


@pytest.mark.parametrize(
    ("tools", "for_uv", "words"),
    [
        (("uv", "pip"), False, "pip ended with 1"),
        (("uv", "pip"), True, "uv ended with 1"),
        (("pip",), True, "only pip, which does not read UV_DEFAULT_INDEX"),
        ((), False, "neither uv nor pip"),
    ],
)
def test_it_takes_the_installer_that_knows_the_users_index(pod_with, tools, for_uv, words):
    pod = pod_with(*tools)
    if for_uv:
        pod.environment["UV_DEFAULT_INDEX"] = pod.environment.pop("PIP_INDEX_URL")
    failure = pod.failure("nowhere")
    assert words in failure
    assert "s3cret" not in failure and "never replaced" not in failure


@both
def test_a_pip_conf_is_obeyed(pod_with, tool, tmp_path, index):
    pod = pod_with(tool)
    wheel(pod.wheels, "a", "1")
    file = tmp_path / "pip.conf"
    file.write_bytes(f"[install]\r\nno_index = yes\r\nfind-links =\r\n  {pod.wheels}\r\n".encode())
    pod.environment["PIP_CONFIG_FILE"] = str(file)
    assert pod.resolve("a") == ("a==1",)
    assert not index.paths


def test_what_only_looks_like_a_requirement_is_named(pod_with):
    assert "'a==1; rm -rf x' is no pip requirement" in pod_with("uv").failure("a==1; rm -rf x")


def test_uvs_own_index_wins_over_all_of_pips_settings(tmp_path):
    pips = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": "http://a", "PIP_CERT": "/ca.pem"}
    file = tmp_path / "uv.toml"
    for_uv = {"UV_DEFAULT_INDEX": "http://a", "SSL_CERT_FILE": "/ca.pem"}
    for text, expected in [("", for_uv), ("default = true\n", {})]:
        file.write_text(f'[[index]]\nurl = "http://b"\n{text}')
        settings = Settings(pips | {"UV_CONFIG_FILE": str(file)})
        assert settings.uv_index() == str(file)
        assert settings.pip_settings_for_uv() == (expected, [])


def test_no_form_of_a_password_is_shown():
    settings = Settings({"PIP_CONFIG_FILE": os.devnull, "UV_INDEX": "own=https://me:a/b@c@host/x"})
    said = "https://me:a/b@c@host/x https://token@other/y (https://cdn/z.whl?signature=1)"
    assert settings.without_credentials(said) == (
        "https://****@host/x https://****@other/y (https://cdn/z.whl?****)"
    )
