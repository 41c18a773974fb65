"""Runs the calls to a role in one order, and recovers the ranks after a call fails.

sequencer    the queue of a role's calls; start here
execution    runs one call on the ranks, and cleans up if it fails
policy       pure decisions: may a call run, which rank failed, is the communicator still usable
large_results  lets one rank return more than its share, while the total stays bounded
pairing      whether all that a call began has paired within that call
losses       what a caller is told of lost process groups and processes
multi_role   calls that must start on several roles together
output       merges what the ranks print during a call
interface    what all this needs from a role
"""
