"""How the folder of `kubectl collective submit` reaches the pods.

It is one tar.gz archive, cut into parts. Each part is in a Secret, and a pod mounts them all in one
folder, under names that sort in their order.
"""

from __future__ import annotations

from kubecollective_worker.contracts.limits import MIB

#: The archive stays in etcd for as long as its group does, and in the memory of each pod.
MAX_ARCHIVE_BYTES = 8 * MIB
#: A Secret holds at most 1 MiB.
PART_BYTES = 1_000_000
#: The key of the part in its Secret.
KEY = "part"
#: Names the folder in which a container finds the parts.
VARIABLE = "KUBECOLLECTIVE_CODE_PARTS"


def part_name(index: int) -> str:
    return f"part-{index:03}"
