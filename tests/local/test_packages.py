"""Packages in real groups, from a folder of wheels."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import RECOVERY, first_process, ready_spares, send_signal
from tests.package_index import wheel

ACTOR = "import kc_model\nclass Actor:\n    def version(self): return kc_model.VERSION\n"


def spec(folder, packages, **role):
    variables = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "UV_FIND_LINKS": str(folder),
        "UV_NO_CONFIG": "1",
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    return {"packages": packages, "env": env, "workers": [role]}


def version(ctx, name):
    return importlib.import_module(name).VERSION


def run(group, folder, *command):
    environment = {**os.environ, "KUBECOLLECTIVE_LOCAL": str(group.folder)}
    argv = ["kubectl-collective", "run", group.name, "--", *command]
    done = subprocess.run(argv, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_warm_group_installs_for_its_actor_calls_and_commands_and_keeps_its_state(tmp_path):
    lines = []
    wheel(tmp_path, "kc-actor", "1", requires=["kc-model", "torch"], files={"kc_actor.py": ACTOR})
    wheel(tmp_path, "kc-model", "1")
    wheel(tmp_path, "kc-tool", "1")
    wheel(tmp_path, "kc-path", "1", files={"kc.pth": "deep\n", "deep/kc_deep.py": "VERSION = 7"})
    wheel(tmp_path, "kc-vision", "1", requires=["torch==1.0"])
    (code := tmp_path / "code").mkdir()
    given = spec(tmp_path, ["kc-actor"], replicas=2, actor="kc_actor:Actor")
    with kc.local(given, output=lambda rank, line: lines.append(line)) as group:
        assert group.call("version") == ["1", "1"]
        group.run(lambda ctx: ctx.state.update(kept=True))
        wheel(tmp_path, "kc-model", "2")

        pins = group.install("kc-tool", "kc-path")
        assert pins == ["kc-actor==1", "kc-model==1", "kc-path==1", "kc-tool==1"]
        assert group.run(version, "kc_tool") == ["1", "1"]
        assert group.run(version, "kc_deep") == [7, 7]
        assert all(group.run(lambda ctx: shutil.which("kc-tool")))
        assert "1\n" in run(group, code, "sh", "-c", "python -c 'import kc_deep' && kc-tool")
        assert not lines

        with pytest.raises(kc.InstallFailed, match="Ray and torch are never replaced"):
            group.install("kc-model==2", "kc-vision")
        with pytest.raises(ValueError, match="no option"):
            group.install("--index-url=elsewhere")
        status = group.status()
        assert (status.packages.added, status.packages.roles[0].pins) == (
            ["kc-tool", "kc-path"],
            pins,
        )
        assert status.condition("PackagesInstalled").status == "True"
        assert group.run(lambda ctx: ctx.state["kept"]) == [True, True]
    assert importlib.util.find_spec("kc_tool") is None, "the host's Python has it"


@pytest.mark.slow
def test_a_new_rank_and_a_preloaded_command_get_a_package_that_hides_the_images(tmp_path):
    """Ray imports yaml into a rank before any of our code runs there."""
    import yaml

    folder = os.path.dirname(yaml.__file__)
    names = [name for name in os.listdir(folder) if name.endswith(".py")]
    files = {f"yaml/{name}": (tmp_path / folder / name).read_text() for name in names}
    files["yaml/__init__.py"] += "\nVERSION = 'newer'\n"
    for each in ("99", "100"):
        wheel(tmp_path, "PyYAML", each, files=files | {"yaml/late.py": f"VERSION = {each}"})
    (code := tmp_path / "code").mkdir()
    (code / "show.py").write_text("import yaml\nprint(getattr(yaml, 'VERSION', 'older'))\n")
    with kc.local(spec(tmp_path, [], preload=True)) as group:
        assert "older" in run(group, code, "python", "show.py")
        assert group.install("pyyaml==99") == ["pyyaml==99"]
        output = run(group, code, "python", "show.py")
        assert "newer" in output and "starting cold: the packages have changed" in output
        wheel(tmp_path, "kc-fork", "1", files={"torch/__init__.py": ""})
        with pytest.raises(kc.InstallFailed, match="a torch of its own"):
            group.install("kc-fork")
        assert "were preloaded" in run(group, code, "python", "show.py")
        group.reset()
        assert group.run(version, "yaml") == ["newer"]
        group.install("pyyaml==100")
        assert group.run(version, "yaml.late") == [99], "a rank mixes the files of two versions"
        group.reset()
        assert group.run(version, "yaml.late") == [100]


@pytest.mark.slow
def test_the_real_ray_refuses_a_package_with_which_its_workers_would_die(tmp_path):
    wheel(tmp_path, "pyarrow", "99", files={"pyarrow.py": "raise ImportError('another NumPy')"})
    with kc.local(spec(tmp_path, [])) as group:
        with pytest.raises(kc.InstallFailed, match=r"(?s)no rank could start.*another NumPy"):
            group.install("pyarrow==99")
        group.reset()


@pytest.mark.slow
def test_a_build_that_is_given_up_ends(tmp_path):
    (source := tmp_path / "kc-endless-1").mkdir()
    noted = tmp_path / "pid"
    (source / "backend.py").write_text(
        f"import os, signal\nos.symlink(f'/proc/{{os.getpid()}}', {str(noted)!r})\nsignal.pause()"
    )
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    wheel(tmp_path, "kc-tool", "1")
    with kc.local(spec(tmp_path, [])) as group:
        request = (
            f"import kubecollective as kc; kc.connect('local').install('x @ {source.as_uri()}')"
        )
        environment = {**os.environ, "KUBECOLLECTIVE_LOCAL": str(group.folder)}
        with subprocess.Popen([sys.executable, "-c", request], env=environment) as client:
            try:
                wait_for(noted.exists, "the build")
            finally:
                client.send_signal(signal.SIGINT)
        wait_for(lambda: not noted.exists(), "the end of the build")
        assert group.install("kc-tool") == ["kc-tool==1"]


@pytest.mark.slow
def test_a_spare_takes_ranks_with_the_versions_that_were_pinned(tmp_path):
    wheel(tmp_path, "kc-model", "1"), wheel(tmp_path, "kc-tool", "1")
    with kc.local(spec(tmp_path, ["kc-model"], spares=1) | {"recovery": RECOVERY}) as group:
        ready_spares(group, 1)
        group.install("kc-tool")
        wheel(tmp_path, "kc-model", "2"), wheel(tmp_path, "kc-tool", "2")
        for _ in ("the spare", "the pod that has come back as the next spare"):
            (spare,), epoch = ready_spares(group, 1), group.status().epoch
            send_signal("TERM", first_process(group, 0))
            wait_for(lambda epoch=epoch: group.status().epoch > epoch, "the next epoch")
            assert [pod.name for pod in group.wait().workers[0].pods] == [spare]
            with pytest.raises(kc.GroupReformed):
                group.run(version, "kc_model")
            assert group.run(version, "kc_model") + group.run(version, "kc_tool") == ["1", "1"]


@pytest.mark.slow
def test_a_jobs_command_may_be_a_script_of_a_package(tmp_path):
    wheel(tmp_path, "kc-tool", "1")
    with kc.local(spec(tmp_path, ["kc-tool"], command=["kc-tool"])) as group:
        assert group.wait("Succeeded", timeout=60).restarts == 0


@pytest.mark.slow
def test_a_group_with_a_misspelt_package_fails_to_start_in_the_installers_words(tmp_path):
    with pytest.raises(kc.GroupUnavailable, match=r"(?s)InstallFailed.*uv ended.*kc-nowhere"):
        kc.local(spec(tmp_path, ["kc-nowhere"]))
