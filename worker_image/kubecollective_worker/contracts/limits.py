"""How large a call may be. Every byte of one passes through the coordinator's memory."""

from __future__ import annotations

MIB = 2**20

#: The pickled function and its arguments, or the zipped folder of `kubectl collective run`.
MAX_ARGUMENT_BYTES = 32 * MIB
#: The source of the caller's own modules.
MAX_CODE_BYTES = 32 * MIB
#: The results of one call, from all its ranks together.
MAX_RESULT_BYTES = 128 * MIB
#: The calls that wait for one role, in a client and again in the coordinator.
MAX_QUEUED_CALLS = 1024
MAX_QUEUED_BYTES = 256 * MIB
#: Output that waits for a slow client. More is left out, and stays in the pods' logs.
MAX_UNSENT_OUTPUT_BYTES = 16 * MIB
#: The end of a detached run's output, which the coordinator keeps for each role.
MAX_KEPT_OUTPUT_BYTES = 16 * MIB
#: What holding a piece of output costs, beyond its own bytes.
OUTPUT_PIECE_BYTES = 64


def describe_size(size: int) -> str:
    if size >= MIB:
        return f"{size / MIB:.1f} MiB".replace(".0 ", " ")
    return f"{size / 1024:.0f} KiB"


def result_refusal(subject: str, size: int) -> str:
    return (
        f"{subject} {describe_size(size)}, and a call may return "
        f"{describe_size(MAX_RESULT_BYTES)} in all. Keep large values in ctx.state and fetch them "
        "in parts, or write them to files"
    )


def queue_refusal(calls: int, size: int) -> str:
    """Say why a queue may not grow to this many calls and bytes, or nothing if it may."""
    if calls > MAX_QUEUED_CALLS:
        limit = f"{MAX_QUEUED_CALLS} calls"
    elif size > MAX_QUEUED_BYTES:
        limit = f"{describe_size(MAX_QUEUED_BYTES)} of calls"
    else:
        return ""
    return f"the queue is full: at most {limit} may wait. Let some finish, then call again"
