"""What the benchmarks do on a warm group, on a cluster or on this host."""

import time

import kubecollective as kc


def run_program(client: kc.Group, program: str, *arguments: str) -> None:
    """Run a script's text inside the ranks, whose process group is made already."""

    def execute(ctx: kc.Context) -> None:
        import sys

        sys.argv[1:] = arguments
        exec(program, {})

    client.run(execute)


def kill_rank(client: kc.Group, standby_seconds: float) -> tuple[float, float]:
    """Kill rank 1 of two, once the standbys have had time to import torch.

    Returns the times of the kill and of the next correct all-reduce, as a client sees them.
    """

    def reduce(ctx: kc.Context) -> float:
        import torch

        total = torch.ones(1, device=ctx.device)
        torch.distributed.all_reduce(total)
        return float(total)

    client.run(reduce)
    time.sleep(standby_seconds)
    start = time.time()
    try:
        client.rank(1).run(lambda _: __import__("signal").raise_signal(9))
    except kc.GroupReformed:
        pass
    else:
        raise RuntimeError("the rank survived the kill, so there is no recovery to time")
    if client.run(reduce) != [2, 2]:
        raise RuntimeError("the all-reduce after the kill was wrong")
    return start, time.time()
