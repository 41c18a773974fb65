"""The lease under which a pod runs ranks, so that they are known to stop when it is cut off.

1. An agent puts its own clock, `c`, into each heartbeat.
2. The coordinator receives that at `t` by its own clock, which is later than `c` in real time. Its
   next poll grants a lease until `c + seconds`.
3. The pod kills its ranks when the latest lease that it has got runs out.

So they are killed no later than `t + seconds`, whichever messages are lost or late. The two clocks
need not agree, but must run at about the same rate. `coordinator/fence.py` does the waiting.
"""

from __future__ import annotations

from dataclasses import dataclass

from kubecollective_worker.contracts.protocol import LEASE_SECONDS, DesiredRole


@dataclass(frozen=True)
class Lease:
    """Its times are seconds, from 0 in the terms below, and by the agent's clock once granted."""

    #: When a job gets SIGTERM.
    stop_at: float
    #: When a job gets SIGKILL, even if the agent hangs.
    kill_at: float
    #: Whether the ranks of a warm role are killed too, at `stop_at`.
    covers_actors: bool = False

    def from_time(self, clock: float) -> Lease:
        return Lease(clock + self.stop_at, clock + self.kill_at, self.covers_actors)


#: A new pod takes longer than this anyway, so the job may outlast a stall of its coordinator.
LONG = Lease(stop_at=20.0, kill_at=LEASE_SECONDS)


def short(seconds: float) -> Lease:
    """The lease in a role that goes on without a pod, which then counts as unreachable too."""
    return Lease(stop_at=seconds - 1, kill_at=seconds, covers_actors=True)


#: For the least `recovery.leaseSeconds`.
SHORTEST = short(5)


def terms(role: DesiredRole) -> Lease:
    return short(role.lease_seconds) if role.outlives_pods else LONG
