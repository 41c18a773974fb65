"""What a warm rank imports after its pod has switched to other packages."""

import importlib
import sys
import zipfile

import pytest

from kubecollective_worker.host import package_folders, rundir
from kubecollective_worker.rank.packages import RankPackages
from tests.package_index import wheel


@pytest.fixture
def switch(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))
    monkeypatch.syspath_prepend(package_folders.link())

    def to(version):
        folder = package_folders.of_pins([version])
        for name in ("kc_early", "kc_late"):
            files = {f"{name}/{file}.py": f"VERSION = {version}" for file in ("__init__", "part")}
            zipfile.ZipFile(wheel(tmp_path, name, version, files=files)).extractall(folder)
        package_folders.switch_to(folder)

    yield to
    for name in [name for name in sys.modules if name.startswith(("kc_early", "kc_late"))]:
        del sys.modules[name]


def test_an_imported_package_stays_whole_and_the_rank_says_so_once(switch, capsys):
    switch("1")
    importlib.import_module("kc_early")  # as Ray imports numpy, before any code of ours
    packages = RankPackages()
    switch("22")
    packages.follow()
    packages.follow()
    assert importlib.import_module("kc_early.part").VERSION == 1
    assert importlib.import_module("kc_late.part").VERSION == 22
    (line,) = capsys.readouterr().err.splitlines()
    assert "keeps the kc_early that it imported" in line
