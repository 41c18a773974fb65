"""Reads the present state of a group from the API server and from its coordinator."""
