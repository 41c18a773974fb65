"""Follows the training in a rank's process, with no change to the user's code.

    torch_hooks      learns of each optimizer's step, and of checkpoints
    tracker          does all that follows a step, on the thread that trains
    counter          counts and times the steps
    collective_time  how long a step waits in collectives
    schedule         when that is measured
    profiler         records some steps on request
    signals          keeps the errors of tracking apart from those of signal handlers
    sampler          where the main thread spends its time, on request

Nothing here waits for the GPU, except at the end of a profile. An error ends the tracking, and
never reaches the user's code. Importing this package does not import torch.
"""

from __future__ import annotations

import operator
import sys

from kubecollective_worker.rank.training import tracker


def step(number: int | None = None) -> None:
    """Say that a training step has ended, in a loop that has no torch optimizer.

    Call it on every rank. From then on, optimizers are not counted. `number` is how many steps are
    done with this one, which a script that resumes from a checkpoint knows best. Outside a
    group's ranks it does nothing.
    """
    if number is not None and not 0 <= (number := operator.index(number)) < 2**53:
        raise ValueError(f"{number} is not a number of steps")
    count = tracker.of_process().explicit_step
    if "torch._dynamo" in sys.modules:  # The caller may be compiled, and this cannot be.
        count = sys.modules["torch"].compiler.disable(count)
    count(number)
