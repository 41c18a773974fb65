# In this folder: kubectl collective submit data -f group.yaml
# Or on this host: kubectl collective local -f group.yaml
# It needs `ray[data]`: on a cluster, set spec.image to an image that has it.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: data}
spec:
  workers:
  - {replicas: 2, command: [python, train.py]}
  cpuPods:
    replicas: 2
    resources: {requests: {cpu: 500m}, limits: {cpu: 2}}
