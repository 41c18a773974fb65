"""The first process of each container, which starts Ray or the coordinator."""
