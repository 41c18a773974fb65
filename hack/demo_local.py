"""`make demo-local`: form a group on this host, train on it, kill a rank, and go on."""

import contextlib
import os
import subprocess
import time

from rich.console import Console

import kubecollective as kc
from hack import paths

console = Console(markup=False, highlight=False, soft_wrap=True)
SPEC = {"workers": [{"replicas": 2}]}


def plugin(group: kc.LocalGroup, command: str, *arguments: str) -> None:
    argv = [command, group.name, *arguments]
    console.rule(f"kubectl collective {' '.join(argv)}")
    environment = os.environ | {"KUBECOLLECTIVE_LOCAL": str(group.folder)}
    subprocess.run(
        ["kubectl-collective", *argv], env=environment, cwd=paths.ROOT / "examples/ddp", check=True
    )


def main() -> None:
    def add_ranks(ctx: kc.Context) -> int:
        import torch

        total = torch.tensor([ctx.rank + 1])
        torch.distributed.all_reduce(total)
        return int(total)

    def all_reduce() -> None:
        totals = group.run(add_ranks, timeout=60)
        console.print(f"The ranks added 1 and 2, and got {totals}.")
        if totals != [3, 3]:
            raise SystemExit("That is wrong.")

    console.rule(f"kc.local({SPEC})")
    start = time.monotonic()
    with kc.local(SPEC, name="demo") as group:
        console.print(f"Verified and Ready after {time.monotonic() - start:.1f} s.")
        all_reduce()
        plugin(group, "run", "--", "python", "train.py")
        console.rule("Kill rank 1")
        start = time.monotonic()
        with contextlib.suppress(kc.GroupReformed):
            group.rank(1).run(lambda _: __import__("signal").raise_signal(9))
        all_reduce()
        console.print(f"That was {time.monotonic() - start:.2f} s after the kill.")
        group.wait()
        plugin(group, "status")
    console.rule("The group is gone")


if __name__ == "__main__":
    main()
