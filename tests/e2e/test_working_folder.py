"""The template of docs/files.md makes relative paths work in a locked-down pod."""

import re
from pathlib import Path

import pytest
import yaml

import kubecollective as kc
from hack import paths
from tests.e2e.test_locked_down import locked


@pytest.mark.slow
def test_a_volume_as_the_working_folder_takes_uploads(namespace, apply, tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (paths.ROOT / "docs/files.md").read_text(), re.S)
    documented = yaml.safe_load(example)["workers"][0]["template"]["spec"]
    template = locked("worker", volumes=documented["volumes"])
    template["spec"]["containers"][0] |= documented["containers"][0]
    apply("working", {"workers": [{"template": template}]}).wait_ready()

    (tmp_path / "note").write_text("hello")
    with kc.connect("working", namespace) as client:
        assert client.upload(tmp_path / "note").path == "/work/note"
        assert client.run(lambda _: Path("note").read_text()) == ["hello"]
        assert client.upload(tmp_path / "note", folder=tmp_path).files == 1
