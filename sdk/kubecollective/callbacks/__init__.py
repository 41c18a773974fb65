"""Snapshots for the trainers that have a loop of their own. Each module needs its trainer."""
