"""Benchmarks `kc.send_weights` on `kc.local`, beside one raw broadcast of as many bytes."""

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
#: The trainer's ranks in a link. One rank of DDP has the whole model.
MEMBERS: dict[str, dict[str, Any]] = {"first": {"ranks": [0]}, "all": {}}
SENDERS = {"DDP": ("all", "first"), "FSDP2": ("all",)}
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


def measure(group: kc.Group, title: str, link: str) -> None:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for _, raw in itertools.product(range(1 + PAIRS), seconds):  # The first pair warms up.
        seconds[raw].append(max(on_both(group, sent_weights.timed, link, raw)))
    report.compare(title, seconds[False][1:], "raw broadcast", seconds[True][1:], 1.3)
    sender, receiver = on_both(group, sent_weights.extra_memory, link)
    found = f"{sender / MIB:.1f} MiB on a sender, {receiver / MIB:.1f} MiB on the receiver"
    target = f"two buckets of {CPU_SIZES.bucket // MIB} MiB, and 1 MiB for the list of tensors"
    met = max(sender, receiver) <= 2 * CPU_SIZES.bucket + MIB
    report.verdict("  its extra memory", found, target, met)


def main() -> None:
    with kc.local(SPEC, timeout=240) as group:
        for kind, dtype in itertools.product(SENDERS, ("bfloat16", "float32")):
            size, _ = on_both(group, sent_weights.build, kind, dtype)
            cast = ", cast from float32" if dtype == "float32" else ""
            for members, backend in itertools.product(SENDERS[kind], BACKENDS):
                senders = kind if members == "all" else f"rank 0 of {kind}"
                title = f"{size / 1e6:.0f} MB from {senders} on {backend}{cast}"
                measure(group, title, f"{members}-{backend}")


if __name__ == "__main__":
    main()
