"""`kubectl collective logs` goes on without a saved log that it cannot read, and says so."""

from types import SimpleNamespace

import pytest

from kubecollective.api import SavedLog
from kubecollective.client.kube_client import ApiError
from kubecollective.plugin import saved_logs


def read_two(status):
    def refuse(*_):
        raise ApiError("refused", status)

    history = SimpleNamespace(saved_logs=[SavedLog(secret="first"), SavedLog(secret="second")])
    resource = SimpleNamespace(kube=SimpleNamespace(request=refuse, path=lambda *_: ""))
    group = SimpleNamespace(status=SimpleNamespace(history=history))
    return list(saved_logs.read(resource, group, ""))


@pytest.mark.parametrize(
    ("status", "warnings"),
    [
        (403, ["the saved logs cannot be read"]),
        (404, ["the Secret first holds no log", "the Secret second holds no log"]),
    ],
)
def test_secrets_that_are_forbidden_or_gone_give_a_warning(capsys, status, warnings):
    assert read_two(status) == []
    assert capsys.readouterr().err.splitlines() == [f"warning: {w}: refused" for w in warnings]


def test_any_other_error_is_raised():
    with pytest.raises(ApiError):
        read_two(500)
