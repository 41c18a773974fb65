"""Which of its own modules a client sends, and how a rank keeps callers' modules separate."""

import importlib
import io
import os
import subprocess
import sys
import zipfile

import pytest

from kubecollective import CallRefused
from kubecollective.client import own_code, packing
from kubecollective.client.own_code import OwnCode
from kubecollective_worker.pickling import pickler
from kubecollective_worker.rank.caller_code import KEPT_SETS, CallerCode


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into a folder on sys.path."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(packing, "_own_code", OwnCode())

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def contents(zips):
    archives = [zipfile.ZipFile(io.BytesIO(data)) for data in zips.values()]
    return {name: zip.read(name).decode() for zip in archives for name in zip.namelist()}


def in_notebook(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["f"]


def test_imports_are_followed_through_functions_and_packages_are_sent_whole(project):
    project(
        {
            "my_entry.py": "import json, pytest\ndef f():\n    from my_package.a import x",
            "my_package/__init__.py": "",
            "my_package/a.py": "try:\n    import my_late\nexcept ImportError:\n    import absent",
            "my_package/plugins/b.py": "this is no Python",
            "my_package/secret.env": "",
            "my_late.py": "from my_folder import named",
            "my_folder/named.py": "from . import sibling",
            "my_folder/sibling.py": "",
            "my_folder/unrelated.py": "",
            "my_unrelated.py": "",
        }
    )
    assert set(contents(OwnCode().zips(["my_entry"]))) == {
        "my_entry.py",
        "my_package/__init__.py",
        "my_package/a.py",
        "my_package/plugins/b.py",
        "my_late.py",
        "my_folder/named.py",
        "my_folder/sibling.py",
    }


def test_what_pip_installed_in_a_folder_of_the_path_is_not_sent(project):
    installed = ["my_installed/__init__.py", "my_single.py", "my_space/part.py"]
    project(
        {
            "my_entry.py": "import my_installed, my_single\nfrom my_space import part",
            **dict.fromkeys(installed, ""),
            "some-1.dist-info/RECORD": "".join(f"{name},,\n" for name in installed),
            "own.egg-info/SOURCES.txt": "my_entry.py\n",
        }
    )
    assert set(contents(OwnCode().zips(["my_entry"]))) == {"my_entry.py"}


@pytest.mark.parametrize(
    "source",
    [
        "def f(ctx):\n    def inner():\n        from my_module import g",
        "import my_module\ndef f(ctx): return my_module.g()",
        "from my_module import g\ndef f(ctx): return g()",
        "from my_module import cached\ndef f(ctx): return cached()",
        "from my_module import Thing\nthing = Thing()\ndef f(ctx): return thing",
        "class Local:\n    def m(self):\n        import my_module\ndef f(ctx): return Local()",
    ],
)
def test_a_notebook_function_sends_the_module_that_it_uses(project, source):
    text = "import functools\ndef g(): ...\n@functools.cache\ndef cached(): ...\nclass Thing: ..."
    project({"my_module.py": text})
    call = packing.pack(in_notebook(source), (), {}, None, None)
    assert contents(call.code) == {"my_module.py": text}


def test_a_function_that_uses_only_libraries_sends_no_code(project):
    function = in_notebook("import json, pytest\ndef f(ctx):\n    import torch, yaml\n    pytest")
    assert packing.pack(function, (), {}, None, None).code == {}


def test_a_package_with_compiled_parts_is_left_to_the_image(project):
    project({"my_native/__init__.py": "", "my_native/_fast.cpython-311-x86_64-linux-gnu.so": ""})
    assert OwnCode().zips(["my_native"]) == {}


def test_edits_of_the_same_size_in_the_same_instant_are_all_seen(project, tmp_path):
    code = OwnCode()
    for number in range(10):
        project({"my_package/__init__.py": f"x = {number}"})
        os.utime(tmp_path / "my_package/__init__.py", (0, 0))
        assert contents(code.zips(["my_package"])) == {"my_package/__init__.py": f"x = {number}"}


def test_added_and_removed_files_are_seen_and_an_unchanged_package_is_not_read_again(
    project, tmp_path, monkeypatch
):
    project({"my_package/__init__.py": "", "my_package/old.py": ""})
    monkeypatch.setattr(own_code, "_MTIME_RESOLUTION_NANOSECONDS", 0)
    os.utime(tmp_path / "my_package", (2**31, 2**31))
    code = OwnCode()
    assert code.zips(["my_package"]) is code.zips(["my_package", "json"])
    (tmp_path / "my_package/old.py").rename(tmp_path / "my_package/new.py")
    assert set(contents(code.zips([]))) == {"my_package/__init__.py", "my_package/new.py"}


def test_too_much_code_is_refused_and_does_not_break_later_calls(project, tmp_path):
    project({"my_huge.py": "", "my_small.py": ""})
    os.truncate(tmp_path / "my_huge.py", 33 * 2**20)
    code = OwnCode()
    with pytest.raises(CallRefused, match=r"my_huge\.py.*32 MiB"):
        code.zips(["my_huge"])
    assert set(contents(code.zips(["my_small"]))) == {"my_small.py"}


def test_a_pickle_made_by_rays_copy_of_cloudpickle_loads_without_ray():
    data = b"cray.cloudpickle.cloudpickle\nsubimport\n(Vjson\ntR."
    assert pickler.loads(data) is sys.modules["json"]


def test_rays_cloudpickle_is_used_in_place_of_an_old_one_in_the_image(tmp_path):
    (tmp_path / "cloudpickle.py").write_text("__version__ = '1.6.0'")
    script = (
        "import sys; from kubecollective_worker.pickling.pickler import loads; "
        "print(loads(sys.stdin.buffer.read())())"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, input=pickler.dumps(lambda: 7)) == b"7\n"


@pytest.fixture
def rank():
    """Activates code on a rank, which is this process, and imports a module."""
    code = CallerCode()

    def use(name, **modules):
        zips = dict(own_code._zip({f"{top}.py": text.encode()}) for top, text in modules.items())
        code.activate(frozenset(zips), zips)
        return importlib.import_module(name)

    yield use
    code.activate(frozenset(), {})


def test_callers_with_modules_of_one_name_each_get_their_own_and_keep_them(rank):
    first = rank("my_model", my_model="owner = 'a'")
    assert rank("my_model", my_model="owner = 'b'").owner == "b"
    assert rank("my_model", my_model="owner = 'a'") is first
    with pytest.raises(ModuleNotFoundError):
        rank("my_model")


def test_an_unchanged_module_does_not_keep_an_edited_one_alive(rank):
    entry = "from my_data import x"
    assert rank("my_entry", my_entry=entry, my_data="x = 1").x == 1
    assert rank("my_entry", my_entry=entry, my_data="x = 2").x == 2


def test_modules_stay_imported_when_a_caller_begins_to_use_more(rank):
    first = rank("my_model", my_model="")
    assert rank("my_model", my_model="", my_extra="") is first


def test_the_images_module_comes_back_after_a_caller_has_hidden_it(project, rank):
    project({"my_model.py": "owner = 'image'"})
    installed = importlib.import_module("my_model")
    assert rank("my_model", my_model="owner = 'caller'").owner == "caller"
    assert rank("my_model") is installed


def test_old_code_is_removed_from_the_disk(rank):
    files = [rank("my_model", my_model=f"x = {n}").__file__ for n in range(KEPT_SETS + 5)]
    assert [os.path.exists(file) for file in files] == [False] * 4 + [True] * (KEPT_SETS + 1)
