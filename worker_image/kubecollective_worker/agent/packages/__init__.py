"""Installs packages in one pod, into a folder of `host/package_folders.py`.

`pod` is the agent's side. For each installation it starts `__main__`, in the environment that the
container began with, so that this sees the image's packages and no others.
"""
