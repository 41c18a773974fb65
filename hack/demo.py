"""`make demo`: form a group on two nodes, use it, and tear it down."""

import subprocess
import time
from collections.abc import Callable

import yaml
from rich.console import Console

import kubecollective as kc
from hack import paths
from hack.cluster import running_cluster
from hack.groups import AppliedGroup, ObservedVersion, applied, on_each_node

console = Console(markup=False, highlight=False, soft_wrap=True)


def print_conditions(
    group: AppliedGroup, since: int, until: Callable[[ObservedVersion], bool]
) -> None:
    """Print each condition when it becomes true, and each step of the teardown."""
    start, printed = time.time(), set()

    def print_new(seen: ObservedVersion) -> bool:
        terminating = bool(seen.group.metadata.deletion_timestamp)
        for found in seen.group.status.conditions:
            became_true = found.status == "True" and found.type != "Reconciling" and not terminating
            key = (found.type, found.reason)
            if (became_true or found.type == "TornDown") and key not in printed:
                printed.add(key)
                state = f"{found.type}={found.status}"
                elapsed = max(0, seen.received_at - start)
                console.print(f"{elapsed:5.1f} s  {state:24}{found.message}")
        return until(seen)

    group.wait_for_version(print_new, "the demo's group", timeout=600, since=since)


def main() -> None:
    def add_ranks(ctx: kc.Context) -> int:
        import torch

        total = torch.tensor([ctx.rank + 1])
        torch.distributed.all_reduce(total)
        return int(total)

    text = (paths.ROOT / "examples/smallest.yaml").read_text()
    spec = {"workers": [on_each_node(role) for role in yaml.safe_load(text)["spec"]["workers"]]}
    with running_cluster() as cluster, cluster.namespace("demo") as namespace:
        console.rule("Apply this, with one pod on each node")
        console.print(text)
        with applied(cluster, namespace, "demo", spec) as group:
            print_conditions(group, 0, lambda seen: seen.group.status.phase in ("Ready", "Failed"))
            console.rule("kubectl collective status demo")
            subprocess.run(["kubectl", "collective", "status", "demo", "-n", namespace], check=True)
            console.rule("All-reduce 1 + 2 + 3 + 4 on the warm group")
            with kc.connect("demo", namespace) as client:
                totals = client.run(add_ranks, timeout=60)
            console.print(f"The ranks got {totals}.")
            if totals != [10] * 4:
                raise SystemExit("That is wrong.")
            console.rule("kubectl delete cg demo")
            since = len(group.history)
            group.delete()
            print_conditions(group, since, lambda seen: seen.deleted)
            console.print(f"Pods left: {len(group.pods())}.")


if __name__ == "__main__":
    main()
