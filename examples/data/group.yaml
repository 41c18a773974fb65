# In this folder: kubectl collective submit data -f group.yaml
# Or on this host: kubectl collective local -f group.yaml
# It needs `ray[data]`, which the default image lacks. docs/data.md says how to add it.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: data}
spec:
  workers:
  - {replicas: 2, command: [python, train.py]}
  cpuPods:
    replicas: 2
    resources: {requests: {cpu: 500m}, limits: {cpu: 2}}
