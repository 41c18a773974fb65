"""Packages in locked-down pods, with the image's pip, from a folder that the pods mount."""

import os
import tempfile
from pathlib import Path

import pytest

import kubecollective as kc
from hack import paths
from tests.e2e.test_locked_down import create, locked
from tests.package_index import wheel


@pytest.mark.slow
def test_later_pods_get_the_same_versions_after_the_index_has_gained_newer_ones(
    cluster, namespace, apply, after_pods
):
    wheels = Path(after_pods.enter_context(tempfile.TemporaryDirectory(dir=paths.LOCAL)))
    wheels.chmod(0o755)
    for name in ("kc-model", "kc-tool", "kc-more"):
        wheel(wheels, name, "1")
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}
    create(cluster, namespace, "Secret", "index", stringData=settings)
    template = locked("worker", volumes=[{"name": "wheels", "hostPath": {"path": str(wheels)}}])
    template["spec"]["containers"][0]["volumeMounts"] = [{"name": "wheels", "mountPath": "/wheels"}]
    group = apply(
        "packages",
        {
            "packages": ["kc-model"],
            "envFrom": [{"secretRef": {"name": "index"}}],
            "workers": [{"template": template}],
        },
    )
    first = group.wait_ready()
    with kc.connect("packages", namespace) as client:
        assert client.install("kc-tool") == ["kc-model==1", "kc-tool==1"]
        client.run(lambda ctx: ctx.state.update(kept=True))
        for name in ("kc-model", "kc-tool"):
            wheel(wheels, name, "2")

        group.patch({"packages": ["kc-model", "kc-nowhere"]})
        failed = group.wait(lambda s: reason(s) == "InstallFailed", "the failure")
        assert "No matching distribution found for kc-nowhere" in condition(failed).message
        group.patch({"packages": ["kc-model", "kc-more"]})
        changed = group.wait(lambda s: reason(s) == "Installed", "the change")
        assert changed.packages.roles[0].pins == ["kc-model==1", "kc-more==1", "kc-tool==1"]
        assert {seen.group.status.phase for seen in group.history[-4:]} == {"Ready"}
        assert (changed.epoch, changed.workers) == (first.epoch, first.workers)
        assert client.run(lambda ctx: ctx.state["kept"]) == [True]

    for kind in ("worker", "head"):
        epoch = group.status.epoch
        group.kubectl("delete", "pod", group.pods(kind)[0]["metadata"]["name"], "--wait=false")
        assert group.wait_ready(after_epoch=epoch).packages == changed.packages
        with kc.connect("packages", namespace) as client:
            for name in ("kc_model", "kc_tool"):
                assert client.run(lambda ctx, name: __import__(name).VERSION, name) == ["1"]


def condition(status):
    return status.condition("PackagesInstalled")


def reason(status):
    return condition(status).reason
