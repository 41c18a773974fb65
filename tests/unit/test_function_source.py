"""Pickles for another version of Python hold the source of each function, and no bytecode."""

import argparse
import asyncio
import dataclasses
import inspect
import linecache
import pickletools
import textwrap
from pathlib import Path
from types import CodeType

import pytest

from kubecollective_worker.pickling import function_source, pickler


@pytest.fixture
def script(tmp_path):
    """Runs a file as `__main__`, and returns its variables."""

    def run(source, encoding="utf-8", newline="\n"):
        file = tmp_path / "main.py"
        file.write_text(textwrap.dedent(source), encoding, newline=newline)
        variables = {"__name__": "__main__"}
        exec(compile(file.read_bytes(), str(file), "exec"), variables)
        return variables

    return run


def sent(value):
    """The value as a reader gets it that has not seen its classes before."""
    data = pickler.dumps(value, as_source=True)
    assert "marshal" not in {argument for _, argument, _ in pickletools.genops(data)}
    pickler.cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    return pickler.loads(data)


@pytest.mark.parametrize(
    "source",
    [
        "import math\ndef f(): return math.floor(7.5)",
        "def f(n=7): return n and 1 + f(n - 1)",
        "def f(): return later()\ndef later(): return 7",
        "g, f = lambda: 6, lambda: 7",
        "é = 'éé'; f = (lambda:\n  len(é) + 5)",
        "f = lambda g=lambda: 3: g() + 4",
        "f = [lambda: n for n in [7]][0]",
        "f = (lambda n: lambda: n)(7)",
        "if True:\n\tdef f():\n\t\treturn len('''\n12345\n''')",
        "def make(n):\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nf = make(6)",
        "calls = []\ndef once(f): calls.append(f); return f\n@once\ndef f(): return len(calls) + 6",
        "from __future__ import annotations\ndef f():\n def g(x: Unknown): return 7\n return g(0)",
        "class A:\n __n = 7\n def n(self): return self.__n\n"
        "class B(A):\n def n(self): return super().n()\nf = B().n",
        "def f():\n class A: pass\n return len(A.__qualname__) - 5",
    ],
)
def test_a_function_is_the_same_after_travelling_as_source(script, source):
    assert sent(script(source)["f"])() == 7


def test_a_file_with_a_byte_order_mark_and_windows_line_ends_is_read(script):
    assert sent(script("def f():\n  return 'é'\n", "utf-8-sig", "\r\n")["f"])() == "é"


def test_only_the_functions_own_lines_travel(script):
    variables = script("TOKEN = 'secret'; f = lambda: 7  # secret too")
    assert b"secret" not in pickler.dumps(variables["f"], as_source=True)


def test_a_function_whose_file_has_changed_is_refused_by_name(script):
    old = script("def train(): return 1")["train"]
    script("def train(): return 2")
    with pytest.raises(pickler.NoSource, match=r"source of train \(.*main.py, line 1\)"):
        sent(old)


def test_a_script_that_is_edited_and_run_again_sends_its_new_function(script):
    assert sent(script("def train(): return 1")["train"])() == 1
    assert sent(script("def train(): return 22")["train"])() == 22


def test_a_function_that_has_arrived_can_travel_back_without_its_file(script, tmp_path):
    arrived = sent(script("\n\ndef f(x): return lambda: x")["f"])
    (tmp_path / "main.py").unlink()
    linecache.clearcache()
    function_source._search.cache_clear()
    assert sent(arrived)("back")() == sent(arrived("back"))() == "back"


def test_syntax_that_the_reader_lacks_is_reported_with_the_functions_name(script):
    source = function_source.find(script("\n\ndef f(): return 'new'")["f"].__code__)
    with pytest.raises(SyntaxError, match=r"function f \(.*main.py, line 3\) is not valid in Py"):
        function_source.load(*source._replace(text="\ndef f(): return ?"))


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, dataclasses])
def test_every_function_of_a_real_module_is_found(module):
    codes = [compile(Path(module.__file__).read_bytes(), module.__file__, "exec")]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    functions = [
        code
        for code in codes
        if code.co_flags & inspect.CO_NEWLOCALS
        and code.co_name.strip("<>") in (code.co_name, "lambda")
    ]
    assert len(functions) > 40
    assert [code for code in functions if not function_source.find(code)] == []


def test_a_dataclass_gets_generated_methods_anew_and_keeps_its_own(script):
    source = """
        import dataclasses

        @dataclasses.dataclass(slots=True, unsafe_hash=True)
        class Config:
            rate: float
            scale: dataclasses.InitVar[int] = 1
            _seed: int = dataclasses.field(default=3, compare=False, metadata={"help": "any"})

            def __post_init__(self, scale):
                self.rate *= scale

            def __repr__(self):
                return f"rate {self.rate}"

        config = Config(2, 3)
    """
    config = script(source)["config"]
    arrived = sent(config)
    cls = type(arrived)
    assert cls is not type(config)
    assert (repr(arrived), cls(1, 2).rate, cls(1)._seed) == ("rate 6", 2, 3)
    assert {arrived, cls(6, _seed=4)} == {arrived}
    described = [(field.type, dict(field.metadata)) for field in dataclasses.fields(cls)]
    assert described == [(float, {}), (int, {"help": "any"})]


def test_a_dataclass_keeps_a_hash_that_it_has_borrowed(script):
    source = "import dataclasses\n@dataclasses.dataclass\nclass A:\n __hash__ = object.__hash__"
    cls = sent(script(source)["A"])
    assert cls() == cls()
    assert cls.__hash__ is object.__hash__


@pytest.mark.parametrize(
    "source",
    [
        "@dataclass\nclass A:\n a: int\n __match_args__ = ()\nf = lambda: A.__match_args__",
        "@dataclass(match_args=False)\nclass A: a: int\nf = lambda: hasattr(A, '__match_args__')",
        "@dataclass\nclass A: _a: int = 1\nA._a = 2\nf = lambda: A._a",
        "@dataclass\nclass A: a: int\n@dataclass\nclass B(A): pass\nf = lambda: get_type_hints(B)",
        "@dataclass\nclass A: a: int = 1\nclass B(A): a = property(lambda _: 2, lambda *_: None)\n"
        "@dataclass\nclass C(B): pass\nf = lambda: C(3).a",
        "@dataclass\nclass A: a: int = 1\n@dataclass\nclass B(A): a: ClassVar[int] = 2\n"
        "f = lambda: repr(B())",
        "@dataclass\nclass A:\n def __post_init__(self): self.kind = B.__name__\n"
        "@dataclass\nclass B(A): pass\nf = lambda: A.__subclasses__()[0]().kind",
        "A = namedtuple('A', 'a b')\nA.__new__.__defaults__ = (1, 2)\nf = lambda: A()",
    ],
)
def test_a_generated_class_behaves_the_same_after_travelling(script, source):
    imports = "from collections import *\nfrom dataclasses import *\nfrom typing import *\n"
    function = script(imports + source)["f"]
    assert sent(function)() == function()


def test_a_wrapper_around_a_generated_method_is_refused_and_not_dropped(script):
    source = """
        import dataclasses, functools
        @dataclasses.dataclass
        class A: pass
        generated = A.__init__
        A.__init__ = functools.wraps(generated)(lambda self: print("made") or generated(self))
    """
    with pytest.raises(pickler.NoSource, match="__init__"):
        sent(script(source)["A"])
