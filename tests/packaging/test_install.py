"""The distribution, installed as a user would: into an empty virtualenv, away from the checkout."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

from hack import bootstrap, paths
from hack.commands import run

UV = paths.VENV / "bin" / "uv"
PACKAGES = {"kubecollective", "kubecollective_operator", "kubecollective_worker"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that a file missing there is missed here too."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--no-build-isolation", "--python", sys.executable, "-o", folder, paths.ROOT)
    (built,) = folder.glob("*.whl")
    return built


def install(folder, requirement):
    """Return a function that runs one of the new virtualenv's programs."""
    venv = folder / "venv"
    pins = folder / "pins.txt"  # without their hashes, which a local wheel or a URL could not have
    lines = bootstrap.LOCK.read_text().splitlines()
    pins.write_text("\n".join(line.rstrip("\\") for line in lines if not line.startswith(" ")))
    run(UV, "venv", "--python", sys.executable, venv, cwd=folder)
    run(UV, "pip", "install", "--python", venv, "--constraints", pins, requirement, cwd=folder)
    env = {"PATH": f"{venv / 'bin'}{os.pathsep}{os.defpath}", "HOME": str(folder)}
    return lambda *argv: run(*argv, env=env, cwd=folder)


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = {
        str(path.relative_to(root))
        for root in paths.SOURCE_ROOTS
        for path in root.glob("kubecollective*/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert shipped == source
    assert {name.split("/")[0] for name in shipped} == PACKAGES


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_client_and_the_plugin_work_without_ray_torch_or_kopf(tmp_path, wheel, origin):
    if origin == "git" and not (paths.ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    user = install(tmp_path, wheel if origin == "wheel" else f"git+{paths.ROOT.as_uri()}")
    script = """
import importlib.util
import kubecollective as kc
from kubecollective.api import validate_spec
print(kc.__file__)
print(kc.connect.__name__, validate_spec({"workers": [{"replicas": 2}]}).workers[0].replicas)
print([name for name in ("kopf", "ray", "torch") if importlib.util.find_spec(name)])
"""
    location, works, heavy = user("python", "-c", script).splitlines()
    assert Path(location).is_relative_to(tmp_path)
    assert (works, heavy) == ("connect 2", "[]")
    assert "status" in user("kubectl-collective", "--help")


def test_the_operator_extra_has_all_that_the_operator_imports_and_can_inject(tmp_path, wheel):
    user = install(tmp_path, f"{wheel}[operator]")
    script = """
import importlib, importlib.util, pkgutil
import kubecollective_operator as operator
for module in pkgutil.walk_packages(operator.__path__, "kubecollective_operator."):
    importlib.import_module(module.name)
print([name for name in ("kopf", "ray", "torch") if importlib.util.find_spec(name)])
"""
    assert user("python", "-c", script).strip() == "['kopf']"
    runtime = tmp_path / "runtime"
    runtime.mkdir()
    user("python", "-m", "kubecollective_operator.inject", runtime)
    injected = {path.parent.name for path in runtime.glob("*/__init__.py")}
    assert injected == {"kubecollective", "kubecollective_worker"}
