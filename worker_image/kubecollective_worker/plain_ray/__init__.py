"""Collective groups over the user's own actors, on any Ray cluster."""
