# The same job on this host: cd examples/ddp && kubectl collective local -f local.yaml
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: ddp}
spec:
  workers:
  - {replicas: 2, command: [python, train.py]}
