# cd examples/data && kubectl collective submit data -f group.yaml
# On this host:       kubectl collective local -f group.yaml
# It needs `ray[data]` in the image, or on this host in your Python.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: data}
spec:
  workers:
  - {replicas: 2, command: [python, train.py]}
  cpuPods:
    replicas: 2
    resources: {requests: {cpu: 500m}, limits: {cpu: 2}}
