"""The coordinator's CPU time and memory with thousands of ranks. It needs no cluster.

`process` runs the real coordinator in a process of its own, so that nothing else is counted.
`pods` simulates its agents and ranks in the benchmark's process, and `channel` connects the two in
place of Ray. `ray_cost` measures what real Ray would add. `group` plays the operator and a client,
`measures` has what is measured, and `targets` judges it.
"""
