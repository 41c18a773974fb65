"""A preloaded start of a real Python process does what a cold one does, or is a cold one."""

import importlib
import itertools
import json
import os
import signal
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from hack.waiting import wait_for
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.contracts.streams import Lines
from kubecollective_worker.host import network, procfs, rundir, subreaper
from kubecollective_worker.process_groups import store
from kubecollective_worker.rank import torchrun
from kubecollective_worker.rank.preload import own_code
from kubecollective_worker.rank.preload.starter import Command, Starter

#: Each library notes whether it was imported while Python was still in `site`.
LIBRARY = """import os, sys
EARLY = bool(getattr(sys.modules["sitecustomize"].__spec__, "_initializing", False))
"""
#: The script's last line prints which were.
REPORT = """
modules = sorted(__import__("sys").modules.items())
print("early:", *(name for name, m in modules if getattr(m, "__dict__", {}).get("EARLY")))
"""
WITH_PREFIX = "[value for name, value in os.environ.items() if name.startswith({!r})]"


class Rank:
    """One rank's command, with a folder of libraries and one of the user's own code."""

    def __init__(self, folder):
        self.libraries, self.code = folder / "site-packages", folder / "code"
        self.log, self.starter, self.epochs = folder / "log", Starter(0), itertools.count(1)
        self.libraries.mkdir()
        self.code.mkdir()
        self.argv = (sys.executable, "train.py", "--lr", "a b")

    def library(self, name, text=""):
        file = self.libraries / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(LIBRARY + textwrap.dedent(text))

    def script(self, text, name="train.py"):
        (self.code / name).write_text(textwrap.dedent(text) + REPORT)

    def start(self, rank=0, **variables):
        epoch = next(self.epochs)
        info = RankInfo("worker", "gloo", epoch, rank, 4, 0, 1, rank, 4, "127.0.0.1")
        environment = torchrun.environment(info, Address("127.0.0.1", 2000 + epoch), "g", epoch)
        environment["PYTHONPATH"] += f":{self.libraries}"
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        self.environment = environment | variables
        return self.starter.start(Command(self.argv, self.environment, self.code, self.log))

    def run(self, code=0, **options):
        assert self.start(**options).wait(100) == code, self.output
        return self.output

    def prepare(self):
        """Return the pid of the waiting process once it has nothing more to do, if there is one."""

        def asleep():
            time.sleep(0.02)
            tree = subreaper.descendants(waiting.pid)
            return tree and procfs.sleeps(tree[0]) and tree[0]

        time.sleep(0.05)  # A library that was written in this tick of the clock counts as changed.
        self.starter.prepare()
        if waiting := self.starter._waiting:
            return wait_for(lambda: asleep() and asleep() and asleep(), "the preloading", 100)
        return None

    def twice(self, **options):
        """The output of the start after a cold one."""
        self.run()
        self.prepare()
        return self.run(**options)

    @property
    def output(self):
        """All of standard error, and then the output. In the log they mix in any order."""
        lines = Lines(1 << 20)
        blocks = lines.add(self.log.read_bytes()) + lines.finish()
        return b"".join(text for _, text in sorted(blocks, key=lambda each: not each[0])).decode()


@pytest.fixture
def rank(tmp_path, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path / "run"))
    rank = Rank(tmp_path)
    for name in ("first", "last"):
        rank.library(name)
    yield rank
    rank.starter.stop()


SELF_PORTRAIT = """
    import first, gc, json, os, signal, sys, threading
    main = {name: str(value) for name, value in globals().items() if name.startswith("__")}
    print(json.dumps({
        "environment": dict(os.environ),
        "same": {
            "arguments": [sys.argv, sys.orig_argv, open("/proc/self/cmdline").read()],
            "main": main | {"__loader__": type(__loader__).__name__, "__spec__": bool(__spec__)},
            "path": [sys.path, os.getcwd(), type(os.environ).__name__],
            "signals": [str(signal.getsignal(n)) for n in signal.valid_signals()],
            "blocked": str(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
            "process": [len(os.listdir("/proc/self/fd")), threading.active_count()],
            "collector": [gc.isenabled(), gc.get_threshold()],
            "input": sys.stdin.read(),
        },
    }))
"""


@pytest.mark.parametrize("form", ["script", "module", "code", "shebang", "options"])
def test_the_script_cannot_tell(rank, form):
    rank.script(SELF_PORTRAIT)
    text = (rank.code / "train.py").read_text()
    (rank.code / "train").write_text(f"#!{sys.executable} -u\n{text}")
    (rank.code / "train").chmod(0o700)
    rank.argv = {
        "script": rank.argv,
        "module": (sys.executable, "-m", "train", "$x"),
        "code": (sys.executable, "-c", text, "-I"),
        "shebang": ("./train", "ü"),
        "options": (sys.executable, "-uO", "-W", "ignore", "train.py"),
    }[form]
    seen = []
    for early in ("early:\n", "early: first\n", "early: first\n"):
        output = rank.run()
        portrait = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        assert early in output
        added = dict(portrait["environment"].items() ^ rank.environment.items())
        assert added.keys() <= {"LC_CTYPE"}  # Python sets it in the C locale.
        seen.append((portrait["same"], added))
        rank.prepare()
    assert seen[0] == seen[1] == seen[2]


def test_exit_codes_and_signals_are_the_scripts(rank):
    rank.script("""
        import first, os, signal, sys
        if os.environ.get("DO") == "raise":
            raise ValueError(first.EARLY)
        if os.environ.get("DO") == "wait":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(40 + first.EARLY))
            print("waiting")
            while True: signal.pause()
    """)
    assert "ValueError: True" in rank.twice(DO="raise", code=1)
    assert "sitecustomize" not in rank.output
    rank.prepare()
    process = rank.start(DO="wait")
    wait_for(lambda: "waiting" in rank.output, "the handler")
    process.stop(60)
    assert process.wait() == 41


def test_the_script_does_not_run_before_it_is_released(rank):
    rank.script("import first; open('ran', 'a').write('x')")
    rank.run()
    assert rank.prepare()
    rank.starter.stop()
    assert (rank.code / "ran").read_text() == "x"


@pytest.mark.parametrize(
    ("argv", "why"),
    [
        ([sys.executable, "-I", "train.py"], "has not loaded the runtime"),
        ([sys.executable, "-S", "train.py"], "has not loaded the runtime"),
        (["./train"], "the command is ./train"),
        (["sh", "-c", f"exec {sys.executable} train.py"], "the command is sh"),
        (["env", "torchrun=1", sys.executable, "train.py", "torchrun"], "a launcher starts"),
    ],
)
def test_a_command_that_cannot_be_held_is_never_started_early(rank, argv, why):
    rank.argv = tuple(argv)
    rank.script("""
        import subprocess, sys
        open('ran', 'a').write('x')
        subprocess.run([sys.executable, "-c", "import first"])
    """)
    (rank.code / "train").write_text(
        f"#!{sys.executable} -E\n{(rank.code / 'train.py').read_text()}"
    )
    (rank.code / "train").chmod(0o700)
    assert why in rank.twice()
    assert (rank.code / "ran").read_text() == "xx"


def test_an_edit_of_the_users_code_takes_effect_and_keeps_the_libraries(rank):
    (rank.code / "model.py").write_text(f"{LIBRARY}import last\nSIZE = 1")
    rank.script("import first, model\nprint('size', model.SIZE)")
    rank.run()
    rank.prepare()
    (rank.code / "model.py").write_text(f"{LIBRARY}import last\nSIZE = 2")
    rank.script("import first, model\nprint('new size', model.SIZE)")
    for _ in range(2):
        assert "new size 2\nearly: first last\n" in rank.run()
        rank.prepare()


@pytest.mark.parametrize(
    ("before", "alike"),
    [
        ("import a\nRATE = 1", True),
        ("import os\ndef main():\n  r = int(os.environ['RANK']) + 1\n  os.environ.get('A')", True),
        ("def helper(): return 1\nimport a  # 1", True),
        ("def main():\n  import a\n  train(1)", True),
        ("DEBUG = 1\nif DEBUG: os.environ['A'] = 'a'", False),
        ("os.environ.update({\n'A':\n'1'})", False),
        ("def main():\n  if 1: import a", False),
        ("sys.path.insert(0, '1')", False),
        ("import a1", False),
        ("1 +", False),
    ],
)
def test_which_edits_may_change_an_import(before, alike):
    assert own_code.imports_alike(before.encode(), before.replace("1", "2").encode()) is alike


def test_an_editable_install_with_its_own_hook_is_own_code(rank, tmp_path):
    (file := tmp_path / "mine.py").write_text(LIBRARY)
    hook = f"""
        import importlib.util
        class Hook:
            def find_spec(name, path, target=None):
                if name == "mine":
                    return importlib.util.spec_from_file_location(name, {str(file)!r})
        sys.meta_path.append(Hook)
    """
    rank.library("editable_hook", hook)
    rank.library("plugins", "import mine")
    rank.script("import editable_hook, plugins")
    assert "none from plugins on: it uses the script's own mine" in rank.twice()


def test_an_import_gets_no_further_than_reading_the_running_jobs_port(rank):
    rank.library("first", "open(os.environ['MASTER_PORT'], 'a').write('joined')")
    rank.script("import first")
    rank.twice()
    assert [file.read_text() for file in rank.code.glob("200?")] == ["joined"] * 2


def test_a_process_that_is_released_in_a_slow_import_still_starts(rank):
    slow = """
        while EARLY and not os.path.exists("go"): __import__("time").sleep(0.01)
        os.getenv("MASTER_PORT")
    """
    rank.library("first", slow)
    rank.script("import time, first")
    rank.run()
    rank.prepare()
    released = rank.start()
    assert rank.prepare() is None
    (rank.code / "go").touch()
    assert released.wait(30) == 0
    assert rank.prepare()


def test_an_error_of_ours_after_the_release_gives_a_cold_start(rank):
    rank.library(
        "first",
        "if EARLY: os.listdir = lambda f, real=os.listdir: real(f) if 'proc' in f else 1 / 0",
    )
    rank.script("import first")
    assert "starting cold: preloading has failed: ZeroDivisionError" in rank.twice()


def test_own_code_on_the_python_path_is_not_preloaded(rank, tmp_path, monkeypatch):
    (tmp_path / "repo" / "mine").mkdir(parents=True)
    (tmp_path / "repo" / "mine" / "model.py").write_text(f"{LIBRARY}import last")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'repo'}:{os.environ.get('PYTHONPATH', '')}")
    rank.script("import mine.model")
    assert "early: last\n" in rank.twice()


@pytest.mark.parametrize(
    ("change", "why", "value"),
    [
        (lambda r: r.library("first", "VALUE = 'patched'"), "first.py has changed", "patched"),
        (lambda r: r.library("optional"), "site-packages has changed", "found"),
        (lambda r: (r.code / "optional.py").touch(), "the module optional is now", "found"),
        (lambda r: (r.code / "first.py").write_text("VALUE = 7"), "module first is now", "7"),
        (
            lambda r: r.script(
                "import os; os.environ['V'] = 'set'\nimport first\nprint(first.VALUE)"
            ),
            "the imports or the variables in",
            "set",
        ),
        (lambda r: setattr(r, "argv", (*r.argv, "-v")), "the command has changed", "None"),
    ],
    ids=["patch", "install", "new file", "hiding file", "new variable", "new argument"],
)
def test_what_changes_while_it_waits_takes_effect_by_a_cold_start(rank, change, why, value):
    reader = """
        VALUE = os.environ.get("V")
        try: import optional; VALUE = "found"
        except ImportError: pass
    """
    rank.library("first", reader)
    rank.script("import first\nprint(first.VALUE)")
    rank.run()
    rank.prepare()
    change(rank)
    output = rank.run()
    assert "starting cold: " in output and why in output
    assert f"{value}\nearly:\n" in output
    rank.prepare()
    assert "starting cold" not in rank.run() and f"{value}\nearly:" in rank.output


@pytest.mark.parametrize("read", ["os.environ['RANK']", "os.environb[b'RANK'].decode()"])
def test_a_library_that_reads_rank_sees_the_right_one(rank, read):
    rank.library("first", f"RANK = {read}")
    rank.script("import first; print('rank', first.RANK)")
    assert "rank 0\nearly: first\n" in rank.twice()
    rank.prepare()
    assert "rank 3\nearly:\n" in rank.run(rank=3)
    assert "starting cold: RANK has changed" in rank.output


def test_another_rank_needs_no_cold_start_if_no_import_has_read_it(rank):
    rank.script("import first, os; print('rank', os.environ['RANK'])")
    assert "rank 3\nearly: first\n" in rank.twice(rank=3)


@pytest.mark.parametrize(
    ("library", "before", "why"),
    [
        ("VALUE = os.getenv('MASTER_PORT')", "", "it reads MASTER_PORT"),
        ("VALUE = os.environ.copy()['MASTER_PORT']", "", "it reads MASTER_PORT"),
        ("ALL = dict(os.environ); __getattr__ = lambda _: ALL['MASTER_PORT']", "", "it reads"),
        ("VALUE = {k.lower(): v for k, v in os.environ.items()}['master_port']", "", "it reads"),
        (f"(VALUE,) = {WITH_PREFIX.format('MASTER_P')}", "", "it reads MASTER_PORT"),
        (
            f"VALUE = ''.join({WITH_PREFIX.format('V_')})",
            "os.environ['V_A'] = port",
            "the script first",
        ),
        ("VALUE = os.getenv('V')", "os.environ['V'] = port", "the script first sets V"),
        ("VALUE = sys.port", "sys.port = port", "importing it raised AttributeError"),
        ("import helper; VALUE = helper.port", "", "it uses the script's own helper"),
        ("import stub; VALUE = stub", "sys.modules['stub'] = port", "it looks for stub"),
    ],
    ids=[
        "port",
        "copy",
        "kept copy",
        "lower case",
        "prefix",
        "new prefix",
        "set by the script",
        "raises",
        "own module",
        "stub",
    ],
)
def test_preloading_stops_before_a_library_that_would_differ(rank, library, before, why):
    rank.library("middle", library)
    rank.library("stub")
    (rank.code / "helper.py").write_text("import os; port = os.environ['MASTER_PORT']")
    rank.script(f"""
        import first, os, sys
        port = os.environ["MASTER_PORT"]
        {before}
        import middle, last
        assert middle.VALUE == port
    """)
    rank.twice()
    assert f"none from middle on: {why}" in rank.output
    rank.prepare()
    assert "early: first\n" in rank.run()


def test_native_code_is_not_preloaded_after_the_script_has_set_any_variable(rank):
    rank.script("import os; os.environ['V'] = '1'; import first, numpy, last")
    assert "early: first\n" in rank.twice()
    assert "none from numpy on: the script first sets V. Set that in env" in rank.output


def test_a_variable_that_has_its_value_already_or_that_a_library_sets_is_no_obstacle(rank):
    rank.library("first", f"os.environ.setdefault('CACHE', '/cache'); {WITH_PREFIX.format('V_')}")
    rank.script("""
        import os; os.environ["RANK"] = "0"
        import first, numpy, last
        print(os.environ["CACHE"])
    """)
    assert "/cache\nearly: first last\n" in rank.twice()


def test_what_an_import_prints_comes_once_and_with_its_start(rank):
    rank.library("first", "print('out'); print('err', file=sys.stderr)")
    rank.library("middle", "os.getenv('MASTER_PORT')")
    rank.script("import first, middle")
    cold = rank.run()
    rank.prepare()
    assert rank.output == cold
    lines = rank.run().splitlines()
    assert (lines.count("out"), lines.count("err"), lines.count("early: first")) == (1, 1, 1)
    assert b"\xfeerr" in rank.log.read_bytes()


def test_an_optional_module_that_fails_is_no_obstacle(rank):
    rank.library("first", "try: import optional\nexcept ImportError: pass")
    rank.library("optional", "import missing")
    rank.script("import first, last")
    assert "early: first last\n" in rank.twice()


def test_a_library_that_is_only_looked_for_is_not_imported(rank):
    rank.script("import first, importlib.util; assert importlib.util.find_spec('last')")
    assert "early: first\n" in rank.twice()


def test_what_the_running_script_imports_later_is_preloaded_too(rank):
    rank.library("last", "open(f'last-{EARLY}', 'w')")
    rank.script("""
        import first, os, time
        print("running")
        while not os.path.exists("go"): time.sleep(0.01)
        import last
    """)
    running = rank.start()
    wait_for(lambda: "running" in rank.output, "the script")
    rank.prepare()
    (rank.code / "go").touch()
    wait_for((rank.code / "last-True").exists, "the import")
    assert running.wait(60) == 0
    assert "early: first last\n" in rank.run()


def test_a_waiting_process_that_was_killed_is_no_failure(rank):
    rank.script("import first")
    rank.run()
    os.kill(rank.prepare(), signal.SIGKILL)
    rank.starter._waiting.wait(60)
    assert "starting cold: the waiting process has exited with 137\nearly:\n" in rank.run()
    rank.prepare()
    assert "early: first\n" in rank.run()


def test_it_gives_its_memory_back_when_the_pod_runs_short(rank):
    shortage = """
        from kubecollective_worker.host import cgroup
        cgroup.free_memory = lambda: 1 if os.path.exists("short") else 1 << 40
    """
    rank.library("first", shortage)
    (rank.code / "short").touch()
    rank.script("import first")
    assert "starting cold: the pod has too little free memory" in rank.twice()
    assert "early:\n" in rank.output
    (rank.code / "short").unlink()
    rank.prepare()
    assert "early: first\n" in rank.run()


def test_a_library_is_stopped_before_it_starts_cuda(rank):
    kernels = """
        import torch
        open("asked", "a").write(f"{EARLY} {torch.cuda._nvml_based_avail()}\\n")
        try: torch._C._cuda_init()
        except Exception: pass
        open("started", "a").write(f"{EARLY}\\n")
    """
    rank.library("kernels", kernels)
    rank.script("import torch, kernels")
    assert "none from kernels on: it starts CUDA" in rank.twice()
    assert (rank.code / "asked").read_text() == "False False\nTrue True\nFalse False\n"
    assert (rank.code / "started").read_text() == "False\nFalse\n"


def test_a_rank_connects_to_the_store_only_once_rank_0_listens(monkeypatch):
    def listen_at_third(_):
        if next(sleeps) == 3:
            port.listen()

    rendezvous, sleeps = importlib.import_module("torch.distributed.rendezvous"), itertools.count(1)
    monkeypatch.setattr(rendezvous, "TCPStore", lambda *_, **__: next(sleeps) - 1)
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=float, sleep=listen_at_third))
    store.connect_without_back_off("127.0.0.1")
    with network.bound_socket("127.0.0.1") as port:
        assert rendezvous.TCPStore(*port.getsockname(), is_master=False) == 3


@pytest.mark.parametrize(("reads", "early"), [("", "first last"), ("RANK", "first")])
def test_a_spare_preloads_another_pods_imports_up_to_one_that_needs_its_rank(rank, reads, early):
    rank.library("last", f"SEEN = os.environ.get({reads or 'HOME'!r})")
    rank.script("import first, last, os; print('rank', os.environ['RANK'], last.SEEN == '3')")
    rank.run()
    assert rank.starter.import_record() is None
    rank.prepare()
    record = rank.starter.import_record()
    rank.starter.stop()
    rank.starter = Starter(0)
    rank.starter.prepare_from(record, Command(rank.argv, rank.environment, rank.code, rank.log))
    rank.prepare()
    assert f"rank 3 {bool(reads)}\nearly: {early}\n" in rank.run(rank=3)
    rank.prepare()
    assert "early: first last\n" in rank.run(rank=3)
