"""Verified, warm collective groups on Kubernetes.

Each name is imported when it is first used. A laptop has no Ray or torch, and a group's pod has no
Kubernetes client or pydantic, yet both import this package.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from kubecollective.version import __version__ as __version__

if TYPE_CHECKING:
    from kubecollective.actor_groups.api import create_collective_group as create_collective_group
    from kubecollective.actor_groups.api import (
        destroy_all_collective_groups as destroy_all_collective_groups,
    )
    from kubecollective.actor_groups.api import destroy_collective_group as destroy_collective_group
    from kubecollective.actor_groups.api import get_collective_groups as get_collective_groups
    from kubecollective.actor_groups.handle import ActorGroup as ActorGroup
    from kubecollective.client.connecting import connect as connect
    from kubecollective.client.connecting import create as create
    from kubecollective.client.group import Group as Group
    from kubecollective.client.profiles import Profile as Profile
    from kubecollective.client.progress import RankProgress as RankProgress
    from kubecollective.client.transfers import Transfer as Transfer
    from kubecollective.errors import CallRefused as CallRefused
    from kubecollective.errors import Error as Error
    from kubecollective.errors import GroupReformed as GroupReformed
    from kubecollective.errors import GroupUnavailable as GroupUnavailable
    from kubecollective.errors import InstallFailed as InstallFailed
    from kubecollective.errors import RankError as RankError
    from kubecollective.local_group.starting import LocalGroup as LocalGroup
    from kubecollective.local_group.starting import local as local
    from kubecollective_worker.aggregate import aggregate as aggregate
    from kubecollective_worker.rank.context import Context as Context
    from kubecollective_worker.rank.state.checkpoints import Checkpoints as Checkpoints
    from kubecollective_worker.rank.state.state import State as State
    from kubecollective_worker.rank.training import step as step
    from kubecollective_worker.rank.weights.guard import weights_version as weights_version
    from kubecollective_worker.rank.weights.update import receive_weights as receive_weights
    from kubecollective_worker.rank.weights.update import send_weights as send_weights
    from kubecollective_worker.values import all_gather as all_gather
    from kubecollective_worker.values import all_reduce as all_reduce
    from kubecollective_worker.values import all_to_all as all_to_all
    from kubecollective_worker.values import barrier as barrier
    from kubecollective_worker.values import broadcast as broadcast
    from kubecollective_worker.values import gather as gather
    from kubecollective_worker.values import recv as recv
    from kubecollective_worker.values import reduce as reduce
    from kubecollective_worker.values import reduce_scatter as reduce_scatter
    from kubecollective_worker.values import scatter as scatter
    from kubecollective_worker.values import send as send

_EXPORTS = {
    "ActorGroup": "kubecollective.actor_groups.handle",
    "CallRefused": "kubecollective.errors",
    "Checkpoints": "kubecollective_worker.rank.state.checkpoints",
    "Context": "kubecollective_worker.rank.context",
    "Error": "kubecollective.errors",
    "Group": "kubecollective.client.group",
    "GroupReformed": "kubecollective.errors",
    "GroupUnavailable": "kubecollective.errors",
    "InstallFailed": "kubecollective.errors",
    "LocalGroup": "kubecollective.local_group.starting",
    "Profile": "kubecollective.client.profiles",
    "RankError": "kubecollective.errors",
    "RankProgress": "kubecollective.client.progress",
    "State": "kubecollective_worker.rank.state.state",
    "Transfer": "kubecollective.client.transfers",
    "aggregate": "kubecollective_worker.aggregate",
    "all_gather": "kubecollective_worker.values",
    "all_reduce": "kubecollective_worker.values",
    "all_to_all": "kubecollective_worker.values",
    "barrier": "kubecollective_worker.values",
    "broadcast": "kubecollective_worker.values",
    "connect": "kubecollective.client.connecting",
    "create": "kubecollective.client.connecting",
    "create_collective_group": "kubecollective.actor_groups.api",
    "destroy_all_collective_groups": "kubecollective.actor_groups.api",
    "destroy_collective_group": "kubecollective.actor_groups.api",
    "gather": "kubecollective_worker.values",
    "get_collective_groups": "kubecollective.actor_groups.api",
    "local": "kubecollective.local_group.starting",
    "receive_weights": "kubecollective_worker.rank.weights.update",
    "recv": "kubecollective_worker.values",
    "reduce": "kubecollective_worker.values",
    "reduce_scatter": "kubecollective_worker.values",
    "scatter": "kubecollective_worker.values",
    "send": "kubecollective_worker.values",
    "send_weights": "kubecollective_worker.rank.weights.update",
    "step": "kubecollective_worker.rank.training",
    "weights_version": "kubecollective_worker.rank.weights.guard",
}


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext kubecollective` calls this, to add the cell magic `%%ranks`."""
    magic = importlib.import_module("kubecollective.notebook.magic").RanksMagic(shell)
    shell.register_magic_function(magic.ranks, "cell")


if not TYPE_CHECKING:  # Type checkers see the imports above, and so still catch a misspelt name.
    __all__ = sorted(_EXPORTS)

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_EXPORTS})
