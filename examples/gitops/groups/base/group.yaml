apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: shared}
spec:
  image: worker # each overlay names the real one
  workers:
  - {replicas: 1, ranksPerPod: 2}
