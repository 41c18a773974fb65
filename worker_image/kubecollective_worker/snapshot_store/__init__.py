"""Keeps the parts of snapshots in a pod's memory, and copies them between pods.

    memory   the parts, and the bound on their bytes
    server   answers the pod's ranks, and other pods. It runs in the agent
    client   the requests
    channel  authenticated connections

A store knows nothing of what a part means, imports no torch, and unpickles nothing.
"""
