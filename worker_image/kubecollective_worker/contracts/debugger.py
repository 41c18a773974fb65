"""How a client learns that a rank waits at a debugger's prompt, and what the two say to each other.

The rank prints a notice, which reaches the caller of a call in order with the rank's other output.
The client then opens a tunnel to `SERVICE`, which carries the messages of `contracts.tunnels`:

    rank                                          client
    {"text": ...}                           ->
    {"source_of": file}                     ->
                                            <-    {"source": its text, or ""}
    {"prompt": ..., "post_mortem": bool,
     "attach": the command to attach}       ->
                                            <-    {"line": what was typed, or None to leave}
    {"running": true}, if it may stop again ->

The rank closes the connection when it has left the debugger.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping

SERVICE = "debugger"
#: Answers with the role and the number of each rank that waits at a prompt.
PROMPTS_PATH = "/v1/prompts"
#: A client knows a notice by these words.
NOTICE_MARK = b". If you get no prompt, run: "
#: Holds the folder of a local group, in its pods.
LOCAL_FOLDER_VARIABLE = "KUBECOLLECTIVE_LOCAL_FOLDER"
#: The most text in one message. Even with each character escaped, that is below a message's limit.
MAX_CHARACTERS = 300_000
DEFAULT_ROLE = "worker"


def notice(what: str, command: str) -> bytes:
    start = f"kubecollective: {what}".encode(errors="backslashreplace")
    return start + NOTICE_MARK + command.encode(errors="backslashreplace") + b"\n"


def attach_command(role: str, rank: int, environment: Mapping[str, str]) -> str:
    """The command that opens a rank's prompt. `environment` is that of any of the group's pods."""
    group = environment.get("KUBECOLLECTIVE_GROUP", "NAME")
    words = ["kubectl", "collective", "debug", group, "-r", str(rank)]
    if role != DEFAULT_ROLE:
        words += ["--role", role]
    if folder := environment.get(LOCAL_FOLDER_VARIABLE):
        return f"KUBECOLLECTIVE_LOCAL={shlex.quote(folder)} {shlex.join(words)}"
    return shlex.join([*words, "-n", environment.get("KUBECOLLECTIVE_NAMESPACE", "default")])
