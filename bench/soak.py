"""`make soak`: deals random faults to a group that does checked all-reduces."""

import argparse
import collections
import contextlib
import random
import sys
import time

import kubecollective as kc
from bench import report
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, applied, on_each_node

RANKS = 4
#: How often each fault is dealt, relative to the others. The slow ones are rarer.
FAULTS = {
    "kill": 20,
    "kill two": 5,
    "crash": 8,
    "raise": 30,
    "skip": 10,
    "wrong size": 5,
    "stop": 2,
    "reset": 2,
    "delete pod": 1,
}
#: A call that takes longer than this is a hang.
PATIENCE_SECONDS = 120
#: The coordinator and the agents may grow by this share, from the first quarter to the end.
FLAT = 0.1

_MEMORY = """
import glob, re
for path in glob.glob("/proc/[0-9]*"):
    if re.match(r"ray::Agent|python3.*entry.py.coordinator", open(f"{path}/cmdline").read()):
        print(re.search(r"RssAnon:\\s*(\\d+)", open(f"{path}/status").read())[1])
"""


def deal(group: AppliedGroup, client: kc.Group, fault: str, chance: random.Random) -> int:
    """Deal one fault in a run of all-reduces, then make a clean run. Count the wrong results."""

    def work(ctx: kc.Context, salt: int, fault: str, victims: list[int], when: int) -> int:
        import signal

        import torch

        for step in range(20):
            size = 256
            if ctx.rank in victims and step == when:
                signals = {"crash": signal.SIGSEGV, "stop": signal.SIGSTOP}
                if fault in ("kill", "kill two", *signals):
                    signal.raise_signal(signals.get(fault, signal.SIGKILL))
                elif fault == "raise":
                    raise ValueError("dealt")
                elif fault == "skip":
                    time.sleep(600)
                elif fault == "wrong size":
                    size = 8
            values = torch.full((size,), (salt + step) * (ctx.rank + 1))
            torch.distributed.all_reduce(values)
            if fault != "wrong size" and (values != (salt + step) * 10).any():
                print("WRONG")
        return salt

    def run(fault: str, victims: list[int]) -> bool:
        salt, when = chance.randrange(1 << 40), chance.randrange(20)
        return client.run(work, salt, fault, victims, when, timeout=PATIENCE_SECONDS) == [salt] * 4

    if fault == "reset":
        client.reset(timeout=PATIENCE_SECONDS)
    elif fault == "delete pod":
        group.kubectl("delete", "pod", chance.choice(group.wait_ready().workers[0].pods).name)
    else:
        with contextlib.suppress(kc.RankError, kc.GroupReformed):
            run(fault, chance.sample(range(RANKS), 2 if fault == "kill two" else 1))
            raise RuntimeError(f"a call returned in spite of the fault {fault!r}")
    with contextlib.suppress(kc.GroupReformed):  # Lost state is told once, if not by then.
        return not run("", [])
    return not run("", [])


def memory(group: AppliedGroup) -> int:
    """KiB of the processes that outlive the faults."""
    status = group.wait_ready()
    assert status.coordinator
    places = [(pod.name, "worker") for pod in status.workers[0].pods]
    return sum(
        int(group.exec(pod, "python3", "-ISc", _MEMORY, container=container))
        for pod, container in [(status.coordinator.pod, "coordinator"), *places]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak ARGS=...", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    faults = chance.choices(list(FAULTS), list(FAULTS.values()), k=options.faults)
    spec = {
        "workers": [on_each_node({"replicas": 2, "ranksPerPod": RANKS // 2})],
        "recovery": {"maxRestarts": 10 * options.faults, "hangTimeoutSeconds": 1},
    }
    counts: collections.Counter[str] = collections.Counter()
    with (
        running_cluster() as cluster,
        cluster.namespace("soak") as namespace,
        applied(cluster, namespace, "soak", spec) as group,
        kc.connect("soak", namespace, output=lambda _, line: counts.update([line])) as client,
    ):
        for number, fault in enumerate(faults):
            if number == len(faults) // 4:
                early = memory(group)
            start = time.monotonic()
            try:
                counts["WRONG"] += deal(group, client, fault, chance)
            except TimeoutError:
                counts["HANG"] += 1
            print(f"{number + 1:4} {fault:12}{time.monotonic() - start:5.1f} s", flush=True)
        late = memory(group)
    met = counts["WRONG"] == counts["HANG"] == 0 and late <= early * (1 + FLAT)
    found = f"{counts['WRONG']} wrong, {counts['HANG']} hangs, {early >> 10} to {late >> 10} MiB"
    report.verdict(f"{len(faults)} faults", found, "none wrong, no hang, flat memory", met)
    sys.exit(not met)


if __name__ == "__main__":
    main()
