"""The WebSocket messages in which calls travel between a client and a coordinator.

A connection carries one call at a time. Closing it cancels that call, so Ctrl-C, a killed client
and a cancelled future are all the same event. A message is a JSON header and any number of blobs.

    client                              coordinator
    CALL                          ->
                                  <-    WAITING, if a detached run is ahead of the call
                                  <-    STARTED, OUTPUTS...
                                  <-    PING, every few seconds; the client answers PONG
                                  <-    VALUES..., RESULT
    PING, before a call after a pause   ->    PONG, with the group's version of Python

OUTPUTS has the output of many ranks, and VALUES a part of a large result. A client whose CALL does
not say `batches` knows neither. It gets an OUTPUT for each piece of output, and a whole RESULT.
Output has the marks of `streams` only if the CALL says `streams`.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kubecollective_worker.contracts.calls import PYTHON, Call, CallResult, ResultKind
from kubecollective_worker.contracts.limits import MAX_ARGUMENT_BYTES, MAX_CODE_BYTES, MIB

CALLS_PATH = "/v1/calls"
RESET_PATH = "/v1/reset"
STACKS_PATH = "/v1/stacks"
PROGRESS_PATH = "/v1/progress"
PROFILE_PATH = "/v1/profile"

MAX_CALL_BYTES = MAX_ARGUMENT_BYTES + MAX_CODE_BYTES + MIB
PING_SECONDS = 2.0
#: An OUTPUTS or a VALUES is full at this size.
BATCH_BYTES = MIB

CALL = "call"
WAITING = "waiting"
STARTED = "started"
OUTPUT = "output"
OUTPUTS = "outputs"
VALUES = "values"
RESULT = "verdict"
PING = "ping"
PONG = "pong"


@dataclass(frozen=True)
class WebSocketMessage:
    type: str
    fields: Mapping[str, Any]
    blobs: tuple[bytes, ...]


def encode(type: str, blobs: Sequence[bytes] = (), **fields: Any) -> bytes:
    header = json.dumps([type, fields, [len(blob) for blob in blobs]]).encode()
    return b"".join([len(header).to_bytes(4, "big"), header, *blobs])


def decode(data: bytes) -> WebSocketMessage:
    """Raises ValueError or TypeError for bytes that `encode` did not make."""
    position = 4 + int.from_bytes(data[:4], "big")
    type, fields, sizes = json.loads(data[4:position])
    blobs = []
    for size in sizes:
        blobs.append(data[position : position + size])
        position += size
    if position != len(data):
        raise ValueError(f"a message of {len(data)} bytes describes {position}")
    return WebSocketMessage(type, dict(fields), tuple(blobs))


def encode_call(call: Call, held: Collection[str]) -> bytes:
    """Encode a call. `held` is the code of the connection's previous call, which is not resent."""
    sent = [digest for digest in call.code if digest not in held]
    return encode(
        CALL,
        [call.payload, *(call.code[digest] for digest in sent)],
        sent=sent,
        reused=[digest for digest in call.code if digest in held],
        rank=call.rank,
        timeout=call.timeout,
        seen_epoch=call.seen_epoch,
        python=call.python,
        unwind_seconds=call.unwind_seconds,
        step=call.multi_role_id,
        step_roles=call.roles,
        builtin=call.builtin,
        caller_python=call.caller_python,
        batches=True,
        streams=True,
    )


def decode_call(message: WebSocketMessage, held: Mapping[str, bytes]) -> Call:
    fields = message.fields
    payload, *zips = message.blobs
    return Call(
        payload=payload,
        code={digest: held[digest] for digest in fields["reused"]}
        | dict(zip(fields["sent"], zips, strict=True)),
        rank=None if fields["rank"] is None else int(fields["rank"]),
        timeout=None if fields["timeout"] is None else float(fields["timeout"]),
        seen_epoch=None if fields["seen_epoch"] is None else int(fields["seen_epoch"]),
        python=str(fields["python"]),
        unwind_seconds=float(fields["unwind_seconds"]),
        multi_role_id=str(fields.get("step", "")),
        roles=tuple(map(str, fields.get("step_roles", ()))),
        builtin=str(fields.get("builtin", "")),
        caller_python=str(fields.get("caller_python", PYTHON)),
    )


def decode_output(message: WebSocketMessage) -> Iterator[tuple[int, bytes]]:
    """The rank and the bytes of each piece of an OUTPUT or an OUTPUTS."""
    ranks = message.fields["ranks"] if message.type == OUTPUTS else [message.fields["rank"]]
    return zip(ranks, message.blobs, strict=True)


def encode_result_in_parts(result: CallResult) -> Iterator[bytes]:
    """Encode one part at a time, so that a large result is never in memory twice."""
    first = size = 0
    for index, value in enumerate(result.values):
        if size >= BATCH_BYTES:
            yield encode(VALUES, result.values[first:index])
            first, size = index, 0
        size += len(value)
    yield encode_result(replace(result, values=result.values[first:]))


def encode_result(result: CallResult) -> bytes:
    return encode(
        RESULT,
        result.values,
        kind=result.kind.value,
        message=result.message,
        rank=result.rank,
        traceback=result.traceback,
    )


def decode_result(message: WebSocketMessage, earlier: Sequence[bytes] = ()) -> CallResult:
    """`earlier` has the blobs of the VALUES that came before it."""
    fields = message.fields
    return CallResult(
        ResultKind(fields["kind"]),
        fields["message"],
        fields["rank"],
        fields["traceback"],
        (*earlier, *message.blobs),
    )
