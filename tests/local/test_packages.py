"""Packages in real groups, from a folder of wheels."""

import importlib.util
import os
import shutil
import subprocess

import pytest

import kubecollective as kc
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

        group.install("kc-model==2")
        assert group.call("version") == ["1", "1"]
        assert "keeps the kc-model that it imported" in lines[0]
        assert group.run(lambda ctx: ctx.state["kept"]) == [True, True]
        group.reset()
        assert group.call("version") == ["2", "2"]
    assert importlib.util.find_spec("kc_tool") is None, "the host's Python has it"


@pytest.mark.slow
def test_a_new_rank_and_a_preloaded_command_get_a_package_that_hides_the_images(tmp_path):
    """Ray imports yaml into a rank before any of our code runs there."""
    import yaml

    folder = os.path.dirname(yaml.__file__)
    names = [name for name in os.listdir(folder) if name.endswith(".py")]
    files = {f"yaml/{name}": (tmp_path / folder / name).read_text() for name in names}
    files["yaml/__init__.py"] += "\nVERSION = 'newer'\n"
    wheel(tmp_path, "PyYAML", "99", files=files)
    (code := tmp_path / "code").mkdir()
    (code / "show.py").write_text("import yaml\nprint(getattr(yaml, 'VERSION', 'older'))\n")
    with kc.local(spec(tmp_path, [], preload=True)) as group:
        assert "older" in run(group, code, "python", "show.py")
        assert group.install("pyyaml>=99") == ["pyyaml==99"]
        output = run(group, code, "python", "show.py")
        assert "newer" in output and "starting cold: the packages have changed" in output
        assert "were preloaded" in run(group, code, "python", "show.py")
        group.reset()
        assert group.run(version, "yaml") == ["newer"]


@pytest.mark.slow
def test_a_jobs_command_may_be_a_script_of_a_package(tmp_path):
    wheel(tmp_path, "kc-tool", "1")
    with kc.local(spec(tmp_path, ["kc-tool"], command=["kc-tool"])) as group:
        assert group.wait("Succeeded", timeout=60).restarts == 0


@pytest.mark.slow
def test_a_group_with_a_misspelt_package_fails_to_start_in_the_installers_words(tmp_path):
    with pytest.raises(kc.GroupUnavailable, match=r"(?s)InstallFailed.*uv ended.*kc-nowhere"):
        kc.local(spec(tmp_path, ["kc-nowhere"]))
