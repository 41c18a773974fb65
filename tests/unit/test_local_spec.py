"""How a local group reads its manifest and adapts it to this host, before any process starts."""

import asyncio
import io
from pathlib import Path

import pytest

import kubecollective as kc
from hack import paths
from kubecollective.api import (
    CollectiveGroup,
    GroupSpec,
    InvalidSpec,
    Metadata,
    Role,
    validate_spec,
)
from kubecollective.client.local_folder import GroupFolder
from kubecollective.local_group import host
from kubecollective.local_group.logs import LogFollower
from kubecollective.plugin import manifest
from kubecollective_operator.local.cluster import HostCluster

VALID = (paths.ROOT / "examples/smallest.yaml").read_text()


def read(text, encoding="utf-8"):
    return manifest.read(io.BytesIO(text.encode(encoding)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID.replace("\n", "\r\n"), "utf-8-sig"),
        (VALID, "utf-16"),
        (f"---\nkind: ConfigMap\n---\n{VALID}---\n", "utf-8"),
        (f"{VALID}status: {{phase: Ready}}\n", "utf-8"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(text, encoding):
    assert read(text, encoding) == (
        "demo",
        validate_spec({"workers": [{"replicas": 2, "ranksPerPod": 2}]}),
    )


def test_a_date_in_a_command_stays_text():
    _, spec = read(VALID.replace("ranksPerPod: 2", "command: [echo, 2026-01-31]"))
    assert spec.workers[0].command == ["echo", "2026-01-31"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds 0"),
        (f"{VALID}---\n{VALID}", "holds 2"),
        (VALID.replace("  workers", "\tworkers"), "not valid YAML"),
        (VALID.replace("ranksPerPod", "replicas"), "'replicas' appears twice"),
        (VALID.replace("v1alpha1", "v2"), "apiVersion must be"),
        (VALID.replace("spec:", "specs:"), "unknown field 'specs'"),
        (VALID.replace("ranksPerPod", "ranksperpod"), "ranksperpod: unknown field"),
        (f"{VALID}  env: &loop [*loop]\n", "nested too deeply"),
        ("[\n" * 3000, "nested too deeply"),  # On one line, PyYAML takes seconds to scan it.
        ("#" * (manifest.MAX_BYTES + 1), "larger than 3 MiB"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_manifest_is_refused_with_its_cause(text, message):
    with pytest.raises((kc.Error, InvalidSpec), match=message):
        read(text)


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ({"name": "RATE", "value": 0.1}, r"env\[0\].value: must be text"),
        ({"value": "x"}, r"env\[0\].name"),
        ({"name": "A", "valeu": "x"}, r"env\[0\].valeu: unknown field"),
    ],
)
def test_a_variable_that_the_api_server_would_refuse_is_refused(variable, message):
    with pytest.raises(InvalidSpec, match=message):
        kc.local({"workers": [{"env": [variable]}]})


@pytest.mark.parametrize("name", ["", "../up", "Capital", "a" * 64])
def test_a_name_that_the_api_server_would_refuse_is_refused(name):
    with pytest.raises(InvalidSpec, match=r"metadata\.name"):
        kc.local({"workers": [{}]}, name=name)


def test_fields_that_choose_nodes_are_dropped_with_a_warning_and_the_rest_is_kept():
    _, spec = read((paths.ROOT / "examples/gpu.yaml").read_text())
    kept, warning = host.adapt_spec(spec)
    assert kept == validate_spec({"workers": [{"replicas": 2, "gpu": {"count": 8}}]})
    assert warning.endswith(
        ": spec.topologyKeys, spec.workers[0].resources, spec.workers[0].gpu.product"
    )


def test_a_variable_that_selects_another_interface_is_dropped_with_a_warning():
    variables = [{"name": name, "value": "eth0"} for name in ("OWN", "NCCL_SOCKET_IFNAME")]
    kept, warning = host.adapt_spec(validate_spec({"workers": [{"env": variables}]}))
    assert kept.workers[0].env == variables[:1]
    assert warning.endswith(": spec.workers[0].env[1] (NCCL_SOCKET_IFNAME)")


def test_a_spec_given_as_an_object_is_validated_too():
    with pytest.raises(InvalidSpec, match="two entries have the same role"):
        kc.local(GroupSpec(workers=[Role(), Role()]))


def test_an_operator_that_cannot_start_says_why_and_leaves_nothing(monkeypatch, tmp_path):
    (tmp_path / "aiohttp.py").write_text("raise ImportError('it is too old')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = set(Path("/tmp").glob("kc-*"))
    with pytest.raises(kc.GroupUnavailable, match=r"(?s)operator ended with 1.*it is too old"):
        kc.local({"workers": [{}]})
    assert set(Path("/tmp").glob("kc-*")) <= before


def test_an_error_in_the_output_is_raised_once_and_the_logs_are_still_read(tmp_path):
    def on_line(role, rank, pod, text):
        lines.append((role, rank, pod, text))
        if text == "first":
            raise BrokenPipeError

    (tmp_path / "trainer.pod.worker").write_text("Ray's own\n[rank 2] first\n[rank 3] second\n")
    lines = []
    follower = LogFollower(tmp_path, on_line)
    with pytest.raises(BrokenPipeError):
        follower.flush()
    follower.flush()
    follower.close()
    assert lines == [("trainer", 2, "pod", "first"), ("trainer", 3, "pod", "second")]


@pytest.mark.parametrize(("visible", "shown"), [("", 0), ("-1", 0), ("3", 1)])
def test_too_few_gpus_are_refused_at_once(monkeypatch, visible, shown):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(kc.Error, match=f"needs 2 GPUs, and this host shows {shown}"):
        kc.local({"workers": [{"replicas": 2, "gpu": {}}]})


def test_without_cuda_visible_devices_the_gpus_are_those_that_nvidia_smi_lists(
    monkeypatch, tmp_path
):
    listing = "GPU 0: H100 (UUID: GPU-a)\\n  MIG 1g.10gb Device 0\\nGPU 1: H100\\nGPU 2: H100\\n"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert host.allocate_gpus(validate_spec({"workers": [{"gpu": {"count": 2}}]})) == ["0", "1"]
    assert host.allocate_gpus(validate_spec({"workers": [{"gpu": {}}]}), taken=["0"]) == ["1"]
    with pytest.raises(kc.Error, match="shows 3"):
        host.allocate_gpus(validate_spec({"workers": [{"gpu": {"count": 4}}]}))


def test_a_pod_that_is_removed_is_made_again_with_the_same_gpus():
    spec = validate_spec({"workers": [{"replicas": 2, "gpu": {"count": 2}}]})
    group = CollectiveGroup(metadata=Metadata(name="demo", uid="uid"), spec=spec)
    folder = GroupFolder.create(group)
    try:
        cluster = HostCluster(group, folder, "secret", ["4", "5", "6", "7"])
        head, first, second = cluster.observe_pods()
        asyncio.run(cluster.replace(first.uid))
        assert cluster.observe_pods()[::2] == (head, second)
        assert cluster.observe_pods()[1].uid != first.uid
        assert [pod.gpus for pod in cluster._pods] == [(), ["4", "5"], ["6", "7"]]
        asyncio.run(cluster.stop())
    finally:
        folder.remove()
