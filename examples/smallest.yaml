apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: demo}
spec:
  workers:
  - {replicas: 2, ranksPerPod: 2}
