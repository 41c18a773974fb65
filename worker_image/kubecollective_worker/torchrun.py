"""The environment that torchrun gives a script, so that the script runs here unchanged."""

from __future__ import annotations

from pathlib import Path

from kubecollective_worker.backends import recorder
from kubecollective_worker.network import interface_variables
from kubecollective_worker.pod import rundir
from kubecollective_worker.seat import Address, Seat

_SITE = Path(__file__).parent / "pod" / "site"


def identity(seat: Seat, master: Address) -> dict[str, str]:
    """The variables that say which rank a process is.

    Scripts and torch itself take LOCAL_RANK for the index of their GPU. So where a rank owns
    several, it is the index of the first.
    """
    values = {
        "RANK": seat.rank,
        "WORLD_SIZE": seat.world_size,
        "LOCAL_RANK": seat.gpus[0] if len(seat.gpus) > 1 else seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_world_size,
        "GROUP_RANK": seat.pod_index,
        "GROUP_WORLD_SIZE": seat.pod_count,
        "ROLE_NAME": seat.role,
        "ROLE_RANK": seat.rank,
        "ROLE_WORLD_SIZE": seat.world_size,
        "MASTER_ADDR": master.host,
        "MASTER_PORT": master.port,
        "KUBECOLLECTIVE_BACKEND": seat.backend,
        "KUBECOLLECTIVE_EPOCH": seat.epoch,
        "KUBECOLLECTIVE_LOCAL_RANK": seat.local_rank,
        "KUBECOLLECTIVE_DEVICES": ",".join(map(str, seat.gpus)),
    }
    return {name: str(value) for name, value in values.items()}


def defaults(local_world_size: int) -> dict[str, str]:
    """What torchrun sets unless the user has."""
    threads = {"OMP_NUM_THREADS": "1"} if local_world_size > 1 else {}
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1", **threads}


def environment(
    seat: Seat, master: Address, run_id: str, restarts: int = 0, max_restarts: int = 0
) -> dict[str, str]:
    """The whole environment of one rank's command: the container's own, and torchrun's."""
    inherited = rundir.container_environment()
    return {
        **defaults(seat.local_world_size),
        **interface_variables(seat.host),
        **recorder.variables(inherited),
        **inherited,
        **identity(seat, master),
        "PYTHONPATH": ":".join(filter(None, [str(_SITE), inherited.get("PYTHONPATH")])),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_ERROR_FILE": str(rundir.path() / f"error-{seat.local_rank}.json"),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        # Rank 0 hosts the store. With "True", a second rendezvous in the same process hangs.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
