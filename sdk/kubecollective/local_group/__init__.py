"""The caller's side of `kc.local`: a group on this host, with no Kubernetes.

The group itself is kept by `kubecollective_operator.local`, in a process of its own. The two meet
in a folder. This package is not named `local`, which would hide the function of that name.
"""
