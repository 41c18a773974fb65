"""Lets a job's command be torchrun or `accelerate launch`, without starting ranks of its own.

The command runs once for each rank, as any other does. The launcher reads its options and its
configuration, and sets its variables. Where it would start its processes, it is replaced by the one
script of this rank, which so is monitored, blamed and stopped as if it had been the command.
"""

from __future__ import annotations

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn

from kubecollective_worker.host import network, world_notes

#: Set if the command names a launcher.
VARIABLE = "KUBECOLLECTIVE_LAUNCHER"

_NAMES = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
}


class Verdict(Enum):
    #: It asks for the role's ranks, or was written for one machine and agrees with the role's pods.
    FITS = "fits"
    #: One launcher in each pod, which finds the others at an address that the user has set up.
    HAS_OWN_RENDEZVOUS = "has its own rendezvous"
    DOES_NOT_FIT = "does not fit"


def variables(command: Iterable[str], world_size: int) -> dict[str, str]:
    """What a rank's command needs, if it is a launcher. One alone in its role runs as it is."""
    return {VARIABLE: "1"} if world_size > 1 and names_a_launcher(command) else {}


def set_up(on_own_rendezvous: Callable[[], None]) -> bool:
    """Return whether this process is such a launcher, and if so, keep it from starting ranks."""
    script_or_module = sys.orig_argv[-len(sys.argv) :][:1]
    if not (os.environ.pop(VARIABLE, "") and names_a_launcher(script_or_module)):
        return False

    from torch.distributed.launcher import api

    launch_agent, role = api.launch_agent, dict(os.environ)

    def launch(config: Any, entrypoint: object, arguments: list[str], **options: Any) -> Any:
        # With --run-path, the entry point is a function that runs the first argument.
        script = [entrypoint if isinstance(entrypoint, str) else sys.executable, *arguments]
        verdict = judge(config, role)
        if verdict is Verdict.FITS:
            script = [word.replace("${local_rank}", role["LOCAL_RANK"]) for word in script]
            _become(script, os.environ, role)
        if verdict is Verdict.DOES_NOT_FIT:
            _refuse(explain(config, role, script), int(role["RANK"]))
        role.clear()  # From here on, the hook below lets it start processes.
        on_own_rendezvous()
        return launch_agent(config, entrypoint, arguments, **options)

    def on_audit_event(event: str, details: tuple[Any, ...]) -> None:
        """With one GPU or none, accelerate starts the script without torch, and so marks it."""
        if role and event == "subprocess.Popen":
            _, script, _, environment = details
            if "ACCELERATE_USE_CPU" in (environment or ()):
                _become(script, environment, role)

    api.launch_agent = launch
    sys.addaudithook(on_audit_event)
    return True


def judge(config: Any, role: Mapping[str, str]) -> Verdict:
    """Compare torch's `LaunchConfig` with the role, as its variables describe it."""
    pods, in_pod = int(role["GROUP_WORLD_SIZE"]), int(role["LOCAL_WORLD_SIZE"])
    if config.max_nodes == 1:  # It was written for one machine, and may name all the processes.
        fits = config.nproc_per_node in (1, in_pod, pods * in_pod)
    else:
        fits = config.nproc_per_node == in_pod and config.min_nodes <= pods <= config.max_nodes
    if fits:
        return Verdict.FITS
    host = config.rdzv_endpoint.rsplit(":", 1)[0].strip("[]")
    if in_pod == 1 and config.max_nodes > 1 and host and not network.is_loopback(host):
        return Verdict.HAS_OWN_RENDEZVOUS
    return Verdict.DOES_NOT_FIT


def explain(config: Any, role: Mapping[str, str], script: Sequence[str]) -> str:
    pods, in_pod = role["GROUP_WORLD_SIZE"], role["LOCAL_WORLD_SIZE"]
    nodes = config.max_nodes if config.max_nodes > 1 else pods
    program, *arguments = script
    if program == sys.executable:
        program, arguments = "python", arguments[arguments[0] == "-u" :]
    return (
        f"its launcher asks for {config.nproc_per_node} processes in each of {nodes} pods, but the "
        f"role has {in_pod} in each of {pods}. Set replicas: {nodes} and ranksPerPod: "
        f"{config.nproc_per_node}, or leave the launcher out, since the command runs once for each "
        f"rank: {shlex.join([program, *arguments])}"
    )


def names_a_launcher(words: Iterable[str]) -> bool:
    return any(os.path.basename(word) in _NAMES for word in words)


def _become(
    script: Sequence[str], environment: Mapping[str, str], role: Mapping[str, str]
) -> NoReturn:
    if role["RANK"] == "0":
        print(
            f"kubecollective: the launcher's script runs on the role's {role['WORLD_SIZE']} ranks",
            file=sys.stderr,
        )
    master = {name: role[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would last.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(script[0], list(script), {**environment, **master})


def _refuse(message: str, rank: int) -> NoReturn:
    world_notes.note_refusal(rank, message)
    print(f"kubecollective: rank {rank}: {message}", file=sys.stderr)
    sys.exit(os.EX_CONFIG)
