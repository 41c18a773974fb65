"""A real Jupyter kernel that has neither Ray nor torch, with groups on the cluster."""

import pytest

from tests import kernels

WITHOUT_RAY_OR_TORCH = "import sys; sys.modules.update(ray=None, torch=None)"


@pytest.mark.slow
def test_the_example_runs_as_it_is(cluster, home, tmp_path, monkeypatch):
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(cluster.kubectl("config", "view", "--flatten", "--minify"))
    cluster.kubectl(
        "config", "set-context", "--current", f"--namespace={home}", f"--kubeconfig={kubeconfig}"
    )
    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kubeconfig))
        kernels.check_example(tmp_path, WITHOUT_RAY_OR_TORCH)
    assert cluster.kubectl("get", "cg/notebook", "-n", home, "--ignore-not-found") == ""


def test_a_cell_finds_its_group_by_name_and_namespace(group, tmp_path):
    with kernels.started(tmp_path) as manager:
        kernel = kernels.Kernel(manager)
        kernel.run(f"{WITHOUT_RAY_OR_TORCH}\n%load_ext kubecollective")
        cell = f"%%ranks tally -n {group.namespace}\nimport torch\ntorch.tensor(ctx.world_size)"
        assert kernel.run(cell).value == "[ranks 0-1] tensor(2)"
        kernel.client.stop_channels()
