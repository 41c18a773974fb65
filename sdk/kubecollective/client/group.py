"""`Group` and `Role`: the client objects that `connect`, `create` and `local` return."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

from kubecollective.client import forwarding, packages, profiles, progress, table, transfers
from kubecollective.client.call_queue import CallQueue
from kubecollective.client.calling import AllRanks
from kubecollective.client.coordinator import WAIT_SECONDS, CallTransport, CoordinatorClient
from kubecollective.client.multi_role import run_together
from kubecollective.client.output import Output
from kubecollective.client.packing import pack
from kubecollective.client.profiles import Profile
from kubecollective.client.progress import RankProgress
from kubecollective.client.transfers import PathLike, Transfer
from kubecollective_worker.contracts import websocket

if TYPE_CHECKING:
    from kubecollective.api import GroupStatus


class Group(AllRanks):
    """A client of one group. `close` only disconnects: the group keeps running."""

    def __init__(
        self,
        coordinator: CoordinatorClient,
        epochs: Mapping[str, int | None],
        output: Output | None,
    ) -> None:
        super().__init__(self._only_queue)
        self.name = coordinator.locator.name
        self.namespace = coordinator.locator.namespace
        self.roles = tuple(epochs)
        self._coordinator = coordinator
        self._queues = {
            role: CallQueue(CallTransport(coordinator, role, coordinator.uid), epoch, output)
            for role, epoch in epochs.items()
        }
        self._reset_lock = threading.Lock()

    def role(self, name: str) -> Role:
        """Return the client of one role."""
        if name not in self._queues:
            raise ValueError(f"group {self.name} has no role {name!r}, only {self._role_names()}")
        return Role(self, name)

    def together(
        self,
        sides: Mapping[str, Callable[..., Any] | str],
        /,
        *args: Any,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> dict[str, list[Any]]:
        """Run one call on each of several roles at the same time. Returns the results by role.

        `sides` maps a role's name to a function, or to the name of an actor's method. All get the
        same arguments, and start together. Multi-role calls run in the same order in every role, so
        on a link one client's call never pairs with another client's. If one role fails, the others
        are interrupted.
        """
        queues = {name: self.role(name)._queue() for name in sides}
        calls = {name: pack(side, args, kwargs, None, timeout) for name, side in sides.items()}
        return run_together(queues, calls)

    def reset(self, *, timeout: float = WAIT_SECONDS) -> int:
        """Restart every rank's process, on the same pods. Returns the new epoch, once ready.

        A call that is running raises `GroupReformed`, and so does the next call of every other
        client.
        """
        return self._reset("", timeout)

    def install(self, *requirements: str, timeout: float = WAIT_SECONDS) -> list[str]:
        """Install pip requirements for every rank of every role, with no new pods or processes.

        Returns the pins of all that the group now has on top of its image. Raises `InstallFailed`,
        and changes no pod, if any pod fails.
        """
        return packages.install(self._coordinator, requirements, timeout)

    def status(self) -> GroupStatus:
        """Read the group's current status, with its conditions and its last failure."""
        return self._coordinator.locator.read().status

    def progress(self) -> list[RankProgress]:
        """Read each rank's step, step time, wait and memory, also while a call or a job runs."""
        return progress.read(self._coordinator, "")

    def profile(self, *, seconds: float = 5, ranks: Iterable[int] | None = None) -> Profile:
        """Record whole steps of the running job or call with torch's profiler, for `seconds`.

        By default it records up to 8 ranks: the straggler, if there is one, and the lowest.
        """
        self._only_queue()
        return profiles.record(self._coordinator, self.roles[0], seconds, ranks)

    def upload(
        self,
        source: PathLike,
        to: PathLike = ".",
        *,
        rank: int | None = None,
        folder: PathLike | None = None,
    ) -> Transfer:
        """Copy a file or a folder to every pod, or to that of one rank. `to` names the copy.

        A relative `to` is where the ranks' own `open(to)` looks. With `folder`, it is in the copy
        of that local folder in which `kubectl collective run` works.
        """
        self._only_queue()
        return transfers.upload(self._coordinator, self.roles[0], source, to, rank, folder)

    def download(
        self,
        source: PathLike,
        to: PathLike = ".",
        *,
        rank: int | None = None,
        folder: PathLike | None = None,
    ) -> Transfer:
        """The reverse of `upload`. Without `rank`, the files of all pods are merged.

        Where pods have different files of one name, all but the first get their rank in the name.
        """
        self._only_queue()
        return transfers.download(self._coordinator, self.roles[0], source, to, rank, folder)

    def forward(
        self, port: int, *, rank: int = 0, local_port: int = 0
    ) -> AbstractContextManager[str]:
        """Within a `with` block, reach a port in a rank's pod at the loopback URL that it gives."""
        self._only_queue()
        return self.role(self.roles[0]).forward(port, rank=rank, local_port=local_port)

    def wait(
        self, condition: Literal["Ready", "Succeeded"] = "Ready", *, timeout: float | None = None
    ) -> GroupStatus:
        """Wait until the group is Ready, or its job has succeeded.

        Raises `GroupUnavailable`, with the cause, as soon as the group has failed or is stalled.
        """
        if condition not in ("Ready", "Succeeded"):
            raise ValueError(f"wait for 'Ready' or 'Succeeded', not {condition!r}")
        limit = math.inf if timeout is None else timeout
        return self._coordinator.locator.wait(condition, limit).status

    def delete(self, *, wait: bool = True, timeout: float = 300) -> None:
        """Delete the group. With `wait`, return when it and its pods are gone."""
        self.close()
        self._coordinator.locator.delete(timeout if wait else None)

    def close(self) -> None:
        """Cancel this client's unfinished calls and disconnect. A later call connects again."""
        for queue in self._queues.values():
            queue.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Group {self.namespace}/{self.name}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """IPython shows the group as a table of its pods."""
        return table.mime_bundle(self._coordinator.locator)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Group cannot be pickled. If a function uses one as a global, it must not; in "
            "another process, call kubecollective.connect()"
        )

    def _reset(self, role: str, timeout: float) -> int:
        with self._reset_lock:
            epoch = int(
                self._coordinator.request("POST", websocket.RESET_PATH, role, timeout)["epoch"]
            )
            for name in [role] if role else self.roles:
                self._queues[name].accept_epoch(epoch)
            return epoch

    def _only_queue(self) -> CallQueue:
        if len(self.roles) > 1:
            raise ValueError(
                f"group {self.name} has the roles {self._role_names()}: choose one, as in "
                f"group.role({self.roles[0]!r})"
            )
        return self._queues[self.roles[0]]

    def _role_names(self) -> str:
        return ", ".join(self.roles)


class Role(AllRanks):
    """A client of one role of a group. Calls to different roles run concurrently."""

    def __init__(self, group: Group, name: str) -> None:
        super().__init__(lambda: group._queues[name])
        self.name = name
        self._group = group

    def __repr__(self) -> str:
        return f"<Role {self.name} of group {self._group.namespace}/{self._group.name}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return table.mime_bundle(self._group._coordinator.locator, self.name)

    def reset(self, *, timeout: float = WAIT_SECONDS) -> int:
        """As `Group.reset`, for this role."""
        return self._group._reset(self.name, timeout)

    def progress(self) -> list[RankProgress]:
        """As `Group.progress`, for this role."""
        return progress.read(self._group._coordinator, self.name)

    def profile(self, *, seconds: float = 5, ranks: Iterable[int] | None = None) -> Profile:
        """As `Group.profile`, for this role."""
        return profiles.record(self._group._coordinator, self.name, seconds, ranks)

    def upload(
        self,
        source: PathLike,
        to: PathLike = ".",
        *,
        rank: int | None = None,
        folder: PathLike | None = None,
    ) -> Transfer:
        """As `Group.upload`, for this role."""
        return transfers.upload(self._group._coordinator, self.name, source, to, rank, folder)

    def download(
        self,
        source: PathLike,
        to: PathLike = ".",
        *,
        rank: int | None = None,
        folder: PathLike | None = None,
    ) -> Transfer:
        """As `Group.download`, for this role."""
        return transfers.download(self._group._coordinator, self.name, source, to, rank, folder)

    def forward(
        self, port: int, *, rank: int = 0, local_port: int = 0
    ) -> AbstractContextManager[str]:
        """As `Group.forward`, for this role."""
        return forwarding.forward(self._group._coordinator, self.name, rank, port, local_port)
