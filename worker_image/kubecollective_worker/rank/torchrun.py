"""The environment that torchrun gives a script, so that the script runs here unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kubecollective_worker.backends import recorder
from kubecollective_worker.backends.interfaces import interface_variables
from kubecollective_worker.contracts.ranks import Address, RankInfo
from kubecollective_worker.host import exit_notes, package_folders, rundir
from kubecollective_worker.rank import launcher

SITE = Path(__file__).parent / "site"


def identity(info: RankInfo, master: Address) -> dict[str, str]:
    """The variables that say which rank a process is.

    Scripts and torch itself take LOCAL_RANK for the index of their GPU. So where a rank owns
    several, it is the index of the first.
    """
    values = {
        "RANK": info.rank,
        "WORLD_SIZE": info.world_size,
        "LOCAL_RANK": info.gpus[0] if len(info.gpus) > 1 else info.local_rank,
        "LOCAL_WORLD_SIZE": info.local_world_size,
        "GROUP_RANK": info.pod_index,
        "GROUP_WORLD_SIZE": info.pod_count,
        "ROLE_NAME": info.role,
        "ROLE_RANK": info.rank,
        "ROLE_WORLD_SIZE": info.world_size,
        "MASTER_ADDR": master.host,
        "MASTER_PORT": master.port,
        "KUBECOLLECTIVE_BACKEND": info.backend,
        "KUBECOLLECTIVE_EPOCH": info.epoch,
        "KUBECOLLECTIVE_LOCAL_RANK": info.local_rank,
        "KUBECOLLECTIVE_DEVICES": ",".join(map(str, info.gpus)),
    }
    return {name: str(value) for name, value in values.items()}


def defaults(local_world_size: int) -> dict[str, str]:
    """What torchrun sets unless the user has, but for one value.

    Its mode 1 aborts a failed communicator before it ends the process. In between, the script goes
    on with what the collective has left in its tensor, and may save that. Mode 3 only ends it.
    """
    threads = {"OMP_NUM_THREADS": "1"} if local_world_size > 1 else {}
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3", "PYTHONUNBUFFERED": "1", **threads}


def environment(
    info: RankInfo, master: Address, run_id: str, restarts: int = 0, max_restarts: int = 0
) -> dict[str, str]:
    """The whole environment of one rank's command: the container's own, and torchrun's."""
    inherited = rundir.container_environment()
    inherited |= package_folders.for_command(inherited)
    return {
        **defaults(info.local_world_size),
        **interface_variables(info.host),
        **recorder.variables(inherited),
        **inherited,
        **identity(info, master),
        "PYTHONPATH": ":".join(filter(None, [str(SITE), inherited.get("PYTHONPATH")])),
        "KUBECOLLECTIVE_RANK": str(info.rank),  # A launcher below the command changes RANK.
        rundir.VARIABLE: str(rundir.path()),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_ERROR_FILE": str(exit_notes.torch_error_file(info.rank)),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        # Rank 0 hosts the store. With "True", a second rendezvous in the same process hangs.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def world_guards(info: RankInfo, command: Sequence[str]) -> dict[str, str]:
    """The variables that keep a launcher to the role's world, and have any other one reported."""
    return {
        "KUBECOLLECTIVE_WORLD_SIZE": str(info.world_size),
        **launcher.variables(command, info.world_size),
    }
