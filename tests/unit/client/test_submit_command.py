"""What `kubectl collective submit` sends, and in which order, as a mock API server sees it."""

import io
import json
import tarfile
from base64 import b64decode

import pytest
from typer.testing import CliRunner

from hack import paths
from kubecollective import Error
from kubecollective.client.kube_client import ApiError, KubeClient
from kubecollective.plugin import completion
from kubecollective.plugin.cli import app
from tests import mock_api

GROUPS, SECRETS = mock_api.GROUPS.format("team"), "/api/v1/namespaces/team/secrets"
MANIFEST = (paths.ROOT / "examples/smallest.yaml").read_text()


@pytest.fixture
def api(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text("pass")
    monkeypatch.chdir(tmp_path / "code")
    with mock_api.serving(tmp_path, monkeypatch) as api:
        api.answers |= {GROUPS: {"metadata": {"uid": "1"}}, SECRETS: {}, f"{GROUPS}/job": {}}
        yield api


def submit(*options, manifest=MANIFEST):
    arguments = ["submit", "job", "-f-", *options, "--", "python", "train.py", "-n", "$(3)"]
    return CliRunner().invoke(app, arguments, input=manifest, catch_exceptions=False).stdout


def test_the_job_is_suspended_until_its_code_is_there(api):
    printed = submit("--context=mock", manifest="\ufeff" + MANIFEST.replace("\n", "\r\n"))
    assert printed.endswith("To follow it: kubectl collective logs job -f --context mock\n")
    group, secret, patch = (json.loads(request.body) for request in api.requests)
    assert group["spec"]["workers"][0]["command"] == ["python", "train.py", "-n", "$(3)"]
    assert group["spec"]["code"] == {"secrets": [secret["metadata"]["name"]]}
    assert (group["spec"]["suspend"], patch["spec"]["suspend"]) == (True, False)
    with tarfile.open(fileobj=io.BytesIO(b64decode(secret["data"]["part"]))) as archive:
        assert archive.getnames() == ["train.py"]


@pytest.mark.parametrize(
    "line", ["-f- -- python train.py", "job -f- python train.py -n 3", "my job -f- -- train"]
)
def test_no_word_of_the_command_is_taken_for_the_name_or_an_option(api, line):
    result = CliRunner().invoke(app, ["submit", *line.split()], input=MANIFEST)
    assert (result.exit_code, api.requests) == (2, [])
    assert "Give the job's name, then --, then its command" in result.output


def test_without_a_command_the_manifests_own_runs(api):
    file = paths.ROOT / "examples/data/group.yaml"
    CliRunner().invoke(app, ["submit", "job", "-f", str(file)], catch_exceptions=False)
    (role,) = json.loads(api.requests[0].body)["spec"]["workers"]
    assert role["command"] == ["python", "train.py"]


def test_completion_offers_no_name_that_is_taken(api):
    api.list(GROUPS, "taken")
    assert completion.answer(app, ["submit", ""]) == [":4"]


def test_a_folder_that_is_too_large_is_refused_before_any_request(api, tmp_path):
    with (tmp_path / "code/model.pt").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(Error, match=r"model\.pt \(65536 MiB\)"):
        submit()
    assert api.requests == []


def test_an_operator_of_an_earlier_release_is_named(api, monkeypatch):
    def refuse(*_):
        raise ApiError('strict decoding error: unknown field "spec.code"', 400)

    monkeypatch.setattr(KubeClient, "request", refuse)
    with pytest.raises(Error, match="operator is too old for submit: upgrade it"):
        submit()


def test_a_failure_deletes_no_group_that_this_submit_has_not_created(api):
    api.answers[GROUPS] = 500
    api.answers[f"{GROUPS}/job"] = {"metadata": {"uid": "2"}, "spec": {"workers": [{}]}}
    with pytest.raises(ApiError, match="refused with 500"):
        submit()
    assert [(request.path, request.body) for request in api.requests[1:]] == [
        (f"{GROUPS}/job", b"")
    ]
