"""The operator for one group on this host, which `kc.local` starts as a process of its own.

The plan and the manifests are those of a cluster. A folder stands for the API server, and
processes of this host for KubeRay and the kubelets.
"""
