"""The caller's side of `kc.local`: a group on this host, with no Kubernetes.

`kubecollective_operator.local` runs the group, in a separate process. The two communicate through
the group's folder. This package is not named `local`, which would hide the function of that name.
"""
