"""Measures the network between the pods of a role, and finds a node that is slow."""
