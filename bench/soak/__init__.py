"""`make soak`: deals random faults to a warm group and to a job, and checks what follows each.

To add a kind of fault, give it a row in `faults.KINDS`. Its action goes into `workload` if a rank
takes it, or else into `on_cluster` and `on_host`.
"""
