"""What the client decides about a cell before it sends it."""

from unittest import mock

import pytest

from kubecollective.client.call_queue import CallQueue
from kubecollective.client.coordinator import CallTransport
from kubecollective.errors import CallRefused
from kubecollective.notebook import cells
from kubecollective_worker.contracts import websocket


def test_a_group_of_the_earlier_release_is_sent_no_cell():
    stream = mock.Mock(**{"receive.return_value": websocket.encode(websocket.PONG)})
    coordinator = mock.Mock(uid="", connect=lambda handshake, *_, **__: handshake(stream))
    queue = CallQueue(CallTransport(coordinator, "worker", ""), None, None)
    with pytest.raises(CallRefused, match="older than the client, and takes no cells"):
        cells.run(queue, "1", 1)
    sent = [websocket.decode(call.args[0]).type for call in stream.send.mock_calls]
    assert sent == [websocket.PING]


def test_a_syntax_error_costs_no_call():
    queue = mock.Mock(python="3.9")
    with pytest.raises(CallRefused, match="does not compile"):
        cells.run(queue, "a ?? b", 1)
    queue.run.assert_not_called()


@pytest.mark.parametrize("line", ["!pip install x", "%time f()", "a = !ls", "pip install x", "f?"])
def test_ipythons_own_syntax_is_explained_whatever_the_groups_python(line):
    with pytest.raises(CallRefused, match=r"plain Python.*group\.install"):
        cells.run(mock.Mock(python="3.99"), f"import os\n{line}\n", 1)


@pytest.mark.parametrize("python", ["", "3.99"])
def test_a_python_that_may_be_newer_judges_the_syntax_itself(python):
    queue = mock.Mock(python=python, **{"run.return_value": ["1"]})
    assert cells.run(queue, "a ?? b", 1) == {0: "1"}
