"""How output and results reach a client, of this version and of the first release."""

import asyncio
import contextlib

import pytest
from aiohttp import test_utils, web

from kubecollective_worker.contracts import websocket
from kubecollective_worker.contracts.calls import Call, OutputChunk, RankOutcome, Reply
from kubecollective_worker.contracts.limits import MAX_UNSENT_OUTPUT_BYTES, MIB
from kubecollective_worker.coordinator.call_routes import add_routes
from kubecollective_worker.sequencing.interface import Formation
from kubecollective_worker.sequencing.output import OMISSION

RANKS = range(40)


class InstantRole:
    """Every rank returns at once, with the value and the output that `outcome` gives."""

    def __init__(self, outcome):
        self._outcome = outcome

    async def formed(self):
        return Formation(1, len(RANKS), 1)

    def ended(self, epoch):
        return asyncio.Future()

    def execute(self, epoch, ranks, request, deliver):
        deliver({rank: self._outcome(rank) for rank in ranks})
        return []


def messages_of_a_call(value, printed, batches):
    role = InstantRole(lambda r: RankOutcome(Reply(value(r)), OutputChunk(0, printed(r))))
    call = websocket.decode(websocket.encode_call(Call(b"", seen_epoch=1), ()))
    fields = {name: each for name, each in call.fields.items() if batches or name != "batches"}

    async def run():
        app, messages = web.Application(), []
        add_routes(app, lambda _: role)
        async with contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(
                test_utils.TestClient(test_utils.TestServer(app))
            )
            socket = await client.ws_connect(websocket.CALLS_PATH, max_msg_size=0)
            await socket.send_bytes(websocket.encode(websocket.CALL, call.blobs, **fields))
            while not messages or messages[-1].type != websocket.RESULT:
                messages.append(websocket.decode(await socket.receive_bytes()))
        return [message for message in messages if message.type != websocket.PING]

    return asyncio.run(run())


def output_in(messages):
    outputs = (each for each in messages if each.type in (websocket.OUTPUT, websocket.OUTPUTS))
    return [piece for message in outputs for piece in websocket.decode_output(message)]


def large_value(rank):
    return bytes([rank]) * (MIB // 10)


def line(rank):
    return b"rank %d\n" % rank


def test_all_ranks_output_shares_a_message_and_a_large_result_comes_in_parts():
    output, *parts, result = messages_of_a_call(large_value, line, batches=True)
    assert output_in([output]) == [(rank, line(rank)) for rank in RANKS]
    assert [part.type for part in parts] == [websocket.VALUES] * 3
    earlier = [blob for part in parts for blob in part.blobs]
    assert websocket.decode_result(result, earlier).values == tuple(map(large_value, RANKS))


def test_a_client_of_the_first_release_gets_only_the_messages_that_it_knows():
    *output, result = messages_of_a_call(large_value, line, batches=False)
    found = [(message.type, message.fields, message.blobs) for message in output]
    assert found == [("output", {"rank": rank}, (line(rank),)) for rank in RANKS]
    assert result.blobs == tuple(map(large_value, RANKS))


@pytest.mark.parametrize("batches", [True, False])
def test_output_that_cannot_be_sent_in_time_is_left_out_with_a_note(batches):
    output = dict(output_in(messages_of_a_call(line, lambda _: bytes(MIB), batches)))
    sent = MAX_UNSENT_OUTPUT_BYTES // MIB
    assert [output[rank] for rank in RANKS] == [bytes(MIB)] * sent + [OMISSION] * (40 - sent)
