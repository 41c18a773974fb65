"""The operator: turns each CollectiveGroup into a RayCluster, and writes the group's status.

Start reading at `reconciler.py`, which is the loop, and `plan/__init__.py`, which decides.
"""
