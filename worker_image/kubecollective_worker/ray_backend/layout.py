"""Which ranks share a pod. Here a pod is any set of processes that can share memory."""

from collections.abc import Sequence

from kubecollective_worker.contracts.ranks import name_ranks


class Layout:
    """The ranks grouped into pods by locality, as seen from `rank`.

    Pods are in the order of their lowest ranks, and that rank is the pod's leader.
    """

    def __init__(self, localities: Sequence[str], rank: int) -> None:
        members: dict[str, list[int]] = {}
        for each, locality in enumerate(localities):
            members.setdefault(locality, []).append(each)
        self.pods = list(members.values())
        self.pod_of = {each: pod for pod, ranks in enumerate(self.pods) for each in ranks}
        self.world_size = len(localities)
        self.rank = rank
        self.pod = self.pod_of[rank]
        self.pod_ranks = self.pods[self.pod]  # the ranks of this pod, this one included
        self.index = self.pod_ranks.index(rank)  # in the pod; 0 for the leader
        self.multi_pod = len(self.pods) > 1

    def name_pod_of(self, rank: int) -> str:
        return f"the pod of {name_ranks(self.pods[self.pod_of[rank]])}"
