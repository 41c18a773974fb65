"""Benchmarks `kc.send_weights` on `kc.local`, beside one raw broadcast of as many bytes.

The broadcast is always on the link of rank 0 and the receiver. On one with both trainer ranks it
would also reach the second of them, and so do more work than an update.
"""

import itertools
from collections.abc import Callable
from typing import Any

import kubecollective as kc
from bench import report
from bench.programs import sent_weights
from kubecollective_worker.contracts.limits import MIB
from kubecollective_worker.rank.weights.update import CPU_SIZES

PAIRS = 7
BACKENDS = ("gloo", "ray")
#: The trainer's ranks in a link.
MEMBERS: dict[str, dict[str, Any]] = {"first": {"ranks": [0]}, "all": {}}
#: By the kind of model and the link's members.
SENDERS = {"DDP": {"first": "rank 0 of DDP"}, "FSDP2": {"all": "FSDP2", "first": "gathered FSDP2"}}
SPEC = {
    "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
    "workers": [{"role": "trainer", "ranksPerPod": 2}, {"role": "rollout"}],
    "links": [
        {
            "name": f"{name}-{backend}",
            "backend": backend,
            "members": [{"role": "trainer", **ranks}, {"role": "rollout"}],
        }
        for (name, ranks), backend in itertools.product(MEMBERS.items(), BACKENDS)
    ],
    "recovery": {"standby": False},
}


def on_both(group: kc.Group, function: Callable[..., Any], *args: object) -> tuple[Any, Any]:
    """The greatest result of the senders, and the receiver's."""
    results = group.together({"trainer": function, "rollout": function}, *args)
    return max(results["trainer"]), results["rollout"][0]


def measure(group: kc.Group, title: str, members: str, backend: str) -> None:
    link, ours, raw = f"{members}-{backend}", [], []
    for _ in range(1 + PAIRS):  # The first pair warms up.
        ours.append(max(on_both(group, sent_weights.timed_update, link)))
        raw.append(max(on_both(group, sent_weights.timed_broadcast, f"first-{backend}")))
    report.compare(title, ours[1:], "raw broadcast", raw[1:], 1.3)
    sender, receiver = on_both(group, sent_weights.extra_memory, link)
    found = f"{sender / MIB:.1f} MiB on a sender, {receiver / MIB:.1f} MiB on the receiver"
    target = f"two buckets of {CPU_SIZES.bucket // MIB} MiB, and 1 MiB for the list of tensors"
    met = max(sender, receiver) <= 2 * CPU_SIZES.bucket + MIB
    report.verdict("  its extra memory", found, target, met)


def check_memory_measure(group: kc.Group, size: int) -> None:
    """With `staging` the receiver takes a whole copy for a moment, which the measure must see."""
    _, seen = on_both(group, sent_weights.extra_memory, "all-gloo", "cpu")
    if seen < 0.9 * size:
        raise RuntimeError(f"the measure of memory saw {seen} bytes of a copy of {size}")


def main() -> None:
    with kc.local(SPEC, timeout=240) as group:
        for kind, dtype in itertools.product(SENDERS, ("bfloat16", "float32")):
            size, _ = on_both(group, sent_weights.build, kind, dtype)
            cast = ", cast from float32" if dtype == "float32" else ""
            for (members, senders), backend in itertools.product(SENDERS[kind].items(), BACKENDS):
                title = f"{size / 1e6:.0f} MB from {senders} on {backend}{cast}"
                measure(group, title, members, backend)
        check_memory_measure(group, size)


if __name__ == "__main__":
    main()
