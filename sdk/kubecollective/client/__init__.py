"""The Python client: `connect` and `create`, the `Group` that they return, and its calls.

A call passes through `calling`, `packing`, `call_queue`, `coordinator` and `stream`. Those must
also work in a group's pods, which have no Kubernetes client and no pydantic.
"""
