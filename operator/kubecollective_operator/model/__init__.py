"""Dataclasses, names and settings that all layers of the operator share."""
