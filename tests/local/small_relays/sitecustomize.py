"""On PYTHONPATH, this makes a coordinator give every role one relay for each pod."""

import sys

if sys.orig_argv[-1] == "coordinator":
    from kubecollective_worker.coordinator import rank_calls

    rank_calls.MAX_DIRECT_RANKS = rank_calls.RANKS_PER_RELAY = 0
