"""The operator for one group on this host, which `kc.local` starts as a separate process.

It uses the same plan and manifests as on a cluster. A folder takes the place of the API server, and
`cluster` and `container` do the work of KubeRay and the kubelet.
"""
