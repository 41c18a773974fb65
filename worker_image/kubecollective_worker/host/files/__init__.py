"""Copying files through a tunnel. A pod and a client run the same code, in either direction.

`source` lists and reads, `stream` is the format on the way, and `target` writes.
"""
