"""Measures the network between the pods of a role, and finds the node that slows it."""
