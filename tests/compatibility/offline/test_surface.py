"""Today's source keeps the release's public surface, and the gate sees each kind of loss."""

import shutil

import pytest

from hack import paths
from hack.commands import run
from hack.compatibility import breaks, release, surface
from hack.errors import SetupError

SDK, OPERATOR = "sdk/kubecollective", "operator/kubecollective_operator"
WORKER, CHART = "worker_image/kubecollective_worker", "charts/kubecollective"
CRD, CLI = "crds/collectivegroups.kubecollective.io.yaml", f"{SDK}/plugin/cli.py"

#: The start of the line that the gate must print, and the edit to the release that causes it.
LOSSES = {
    "python kubecollective.barrier: is gone": (
        f"{SDK}/__init__.py",
        '    "barrier": "kubecollective_worker.values",\n',
        "",
    ),
    "python kubecollective.api.Timeouts: is gone": (f"{SDK}/api/__init__.py", '"Timeouts",', ""),
    "python kubecollective.api.InvalidSpec: bases": (
        f"{SDK}/api/validation.py",
        "InvalidSpec(ValueError)",
        "InvalidSpec(Exception)",
    ),
    "python kubecollective.Group.delete: was (*, wait=True, timeout=300)": (
        f"{SDK}/client/group.py",
        "wait: bool = True",
        "block: bool = True",
    ),
    "python kubecollective.Group.role().name: is gone": (
        f"{SDK}/client/group.py",
        "self.name = name",
        "self.title = name",
    ),
    "python kubecollective.Context.rendezvous().rank_offset: is gone": (
        f"{WORKER}/seat.py",
        "rank_offset: int",
        "offset: int",
    ),
    "python kubecollective_worker.ray_backend.register: was ()": (
        f"{WORKER}/ray_backend/__init__.py",
        "def register()",
        "def register(name)",
    ),
    "entry point torch.distributed.backends ray: loads": ("pyproject.toml", ":register", ":absent"),
    "kubectl collective stacks: is gone": (CLI, 'command("stacks")', 'command("traces")'),
    "kubectl collective logs -f: is gone": (CLI, '"--follow", "-f"', '"--follow"'),
    "kubectl collective check --max-bytes: minimum was 4, is 8": (CLI, "min=4", "min=8"),
    "exit code 3: is gone": (CLI, "_SLOW_NODE = 3", "_SLOW_NODE = 4"),
    "exit code for a timeout: value was 124, is 1": (CLI, "error, TimeoutError", "error, KeyError"),
    "coordinator route POST /v1/reset: is gone": (
        f"{WORKER}/coordinator/server.py",
        '"/v1/reset"',
        '"/v2/reset"',
    ),
    "protocol report.charged: is gone": (f"{WORKER}/protocol.py", "charged: int", "counted: int"),
    "protocol desired: required": (
        f"{WORKER}/protocol.py",
        "epoch_limit: int\n",
        "epoch_limit: int\n    new: int\n",
    ),
    "CRD v1alpha1.status.specHash: is gone": (CRD, " specHash:", " hash:"),
    "CRD v1alpha1.spec.workers[].role: default": (CRD, "default: worker", "default: main"),
    "CRD v1alpha1.spec.image: maxLength was 1024": (CRD, "maxLength: 1024", "maxLength: 1000"),
    "CRD v1alpha1.spec.backend: enum": (CRD, "\n                - ray\n", "\n"),
    "CRD v1alpha1.spec: required": (CRD, "- workers\n", "- workers\n            - image\n"),
    "CRD v1alpha1: has a new rule": (CRD, "metadata.name) <= 63", "metadata.name) <= 50"),
    "condition Admitted: is gone": (f"{OPERATOR}/plan/conditions.py", '"Admitted"', '"Let"'),
    "chart .Values.replicas: default was 2": (f"{CHART}/values.yaml", "replicas: 2", "replicas: 1"),
    "chart .Values.enabled: is gone": (f"{CHART}/values.schema.json", '"enabled"', '"wanted"'),
    "metric kubecollective_leader: is gone": (f"{OPERATOR}/metrics.py", '_leader"', '_leads"'),
    "metric kubecollective_queue_depth: kind": (
        f"{OPERATOR}/metrics.py",
        "DEPTH = Gauge",
        "DEPTH = Histogram",
    ),
    "metric kubecollective_api_requests_total: labels": (f"{OPERATOR}/metrics.py", ', "code"', ""),
}
#: Edits that break nobody.
HARMLESS = [
    (f"{SDK}/client/group.py", "class Role(", "class RoleClient("),
    (f"{SDK}/client/group.py", "-> Role:", "-> RoleClient:"),
    (f"{SDK}/client/group.py", "def close(self)", "def close(self, *, force=False)"),
    (CLI, '"--rank", "-r"', '"--rank", "--only", "-r"'),
    (f"{WORKER}/protocol.py", "idle: bool = False", "idle: bool = False\n    busy: bool = True"),
    (CRD, "maxLength: 512", "maxLength: 600"),
    (f"{CHART}/values.schema.json", '"DEBUG"', '"TRACE", "DEBUG"'),
]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """What the gate says about a copy of the release that has all those edits."""
    tree = tmp_path_factory.mktemp("planted") / "tree"
    shutil.copytree(release.tree(), tree)
    for name, old, new in [*LOSSES.values(), *HARMLESS]:
        text = (tree / name).read_text()
        assert old in text, f"{name} has no {old!r}"
        (tree / name).write_text(text.replace(old, new, 1))
    return breaks.in_surface(surface.load(), surface.read(tree))


def test_nothing_of_the_released_surface_is_lost():
    lost = breaks.in_surface(surface.load(), surface.read(paths.ROOT))
    assert not lost, "\n".join(["This breaks users of the release:", *lost])


def test_the_recorded_surface_is_that_of_the_release():
    hint = "run `python -m hack.compatibility record-surface`"
    assert surface.read(release.tree()) == surface.load(), hint


@pytest.mark.parametrize("expected", LOSSES)
def test_a_planted_loss_is_reported(reported, expected):
    assert any(line.startswith(expected) for line in reported), reported


def test_additions_and_internal_renames_are_not_reported(reported):
    assert [line for line in reported if not line.startswith(tuple(LOSSES))] == []


def test_a_shallow_clone_is_told_how_to_get_the_release(tmp_path):
    run("git", "clone", "--depth=1", "--no-checkout", paths.ROOT.as_uri(), tmp_path)
    with pytest.raises(SetupError, match="git fetch --unshallow"):
        release.tree(tmp_path)
