"""Setting variables while another thread reads C's environment."""

import os
import subprocess
import sys

import pytest

from kubecollective_worker.host import environment

# It holds the array as a thread in `getenv` would. The first name makes the array glibc's own.
READER = """
import ctypes, os, subprocess
from kubecollective_worker.host import environment

os.environ["FIRST"] = "1"
array = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ").value
before = ctypes.string_at(array, 16)
{update}({{f"NAME_{{n}}": str(n) for n in range(5000)}})
print(ctypes.string_at(array, 16) == before, subprocess.getoutput("echo $FIRST $NAME_4999"))
"""


def read_across(update):
    program = READER.format(update=update)
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def test_a_reader_keeps_its_array_and_children_get_the_variables():
    assert read_across("environment.update") == ["True", "1", "4999"]


def test_pythons_own_update_frees_that_array():
    if tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split(".")[:2])) >= (2, 41):
        pytest.skip("this glibc frees no array")
    assert read_across("os.environ.update")[0] == "False"


def test_changed_restores_a_value_and_removes_a_new_name(monkeypatch):
    monkeypatch.setenv("OLD_NAME", "old")
    show = "echo ${OLD_NAME-unset} ${NEW_NAME-unset}"
    with environment.changed({"OLD_NAME": "a", "NEW_NAME": "b"}):
        assert subprocess.getoutput(show) == "a b"
    assert subprocess.getoutput(show) == "old unset"
