"""Deals random faults to a warm group and to a job, and checks the values and the blame."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from bench.soak import faults, on_cluster, on_host, target
from bench.soak.drivers import Driver, WarmDriver
from bench.soak.faults import JOB, WARM, Fault
from bench.soak.runner import Soak
from bench.soak.shared_folder import SharedFolder
from bench.soak.tally import Tally
from bench.soak.target import PODS, RANKS_PER_POD, Limits, Target
from hack import isolated, nccl, paths
from hack.cluster import LocalCluster, running_cluster

Start = Callable[[str, SharedFolder], AbstractContextManager[Target]]

_WORLD_SIZE = PODS * RANKS_PER_POD


def _numbers(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first + last).isdecimal() or not first:
        raise argparse.ArgumentTypeError(f"{text!r} is not N or N-M")
    return range(int(first), int(last or first) + 1)


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[Fault]]:
    """The options, and the faults that they choose."""

    def names(allowed: Sequence[str]) -> Callable[[str], list[str]]:
        def split(text: str) -> list[str]:
            found = [name.strip().replace("-", " ") for name in text.split(",")]
            known = {name.replace("-", " "): name for name in allowed}
            if unknown := [name for name in found if name not in known]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of: {', '.join(allowed)}")
            return [known[name] for name in dict.fromkeys(found)]

        return split

    parser = argparse.ArgumentParser(prog="make soak ARGS=...", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many in all (default 200)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed deals the same faults")
    parser.add_argument(
        "--only",
        type=_numbers,
        metavar="N[-M]",
        help="replay the faults with these numbers, of those that the other options deal",
    )
    parser.add_argument(
        "--kinds",
        type=names(list(faults.BY_NAME)),
        help=f"only these, with - for a space: {', '.join(faults.BY_NAME)}",
    )
    parser.add_argument("--groups", type=names([WARM, JOB]), default="warm,job", help="warm,job")
    parser.add_argument(
        "--on",
        choices=["cluster", "host", "nccl"],
        default="cluster",
        help="the local cluster, or kc.local on Gloo or on NCCL (with no GPU, its rehearsal)",
    )
    parser.add_argument(
        "--members",
        choices=target.MEMBERS,
        default="fixed",
        help="with a spare, or elastic, the role is preloaded too",
    )
    parser.add_argument(
        "--patience", type=int, default=1, help="multiplies every deadline, for a busy machine"
    )
    options = parser.parse_args(arguments)
    if min(options.faults, options.patience) < 1:
        parser.error("--faults and --patience must be at least 1")
    kinds = [faults.BY_NAME[name] for name in options.kinds or faults.BY_NAME]
    if options.on != "cluster":
        impossible = [kind for kind in kinds if kind.outside not in on_host.ACTIONS]
        if impossible and options.kinds:
            parser.error(f"{impossible[0].name!r} needs --on cluster")
        kinds = [kind for kind in kinds if kind not in impossible]
    if options.members == "spare":  # On two nodes, nothing would keep a member on the second.
        kinds = [k for k in kinds if k.outside not in (faults.REBOOT_NODE, faults.LOSE_NODE)]
    if options.members == "elastic" and WARM in options.groups:
        parser.error("--members elastic needs --groups job: growing back fails a warm group's call")
    try:
        dealt = faults.deal(options.faults, options.seed, _WORLD_SIZE, kinds, options.groups)
    except ValueError as error:
        parser.error(str(error))
    if options.only is not None:
        if not 1 <= options.only.start < options.only.stop <= len(dealt) + 1:
            parser.error(f"--only must be within 1-{len(dealt)}")
        dealt = [fault for fault in dealt if fault.number in options.only]
    return options, dealt


@contextmanager
def _platform(name: str, limits: Limits, members: dict[str, Any]) -> Iterator[Start]:
    if name != "cluster":
        role: dict[str, Any] = {"gpu": {"count": RANKS_PER_POD}} if name == "nccl" else {}
        if role and nccl.gpu_count() == 1:  # Pods can share a GPU, and the ranks of one cannot.
            role = {"replicas": _WORLD_SIZE, "ranksPerPod": 1, "gpu": {"count": 1}}
        yield lambda group, shared: on_host.started(
            target.spec(group, limits, **role | members), shared, limits
        )
        return
    with running_cluster(redeploy=True) as cluster:
        if not isinstance(cluster, LocalCluster) or len(cluster.nodes) < PODS:
            sys.exit(f"This needs the local cluster, with {PODS} nodes or more. Or use --on host.")
        os.environ.update(cluster.environment)
        yield lambda group, shared: on_cluster.started(cluster, group, shared, limits, **members)


def main() -> None:
    options, dealt = parse(sys.argv[1:])
    if options.on != "cluster":
        isolated.ensure("bench.soak")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It cleans up then, too.
    limits, tally = Limits().times(options.patience), Tally(len(dealt))
    folder: Path = paths.LOCAL / "soak" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    members = target.MEMBERS[options.members]
    try:
        with _platform(options.on, limits, members) as start:
            for group in dict.fromkeys(fault.group for fault in dealt):
                shared = SharedFolder(folder / group)
                with start(group, shared) as running:
                    kind = WarmDriver if group == WARM else Driver
                    driver = kind(running, shared, _WORLD_SIZE, members.get("spares", 0))
                    Soak(driver, tally, folder, limits).run([f for f in dealt if f.group == group])
    finally:
        met = tally.print_verdict()
    if failed := [result.fault.number for result in tally.results if result.findings]:
        print(f"To replay one, add --only {failed[0]} to the same options.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
