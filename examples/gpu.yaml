# Two nodes of eight H100s: sixteen NCCL ranks that stay up and wait for calls.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: h100}
spec:
  topologyKeys: [topology.kubernetes.io/zone]
  workers:
  - replicas: 2
    gpu: {count: 8, product: NVIDIA-H100-80GB-HBM3}
    resources:
      requests: {cpu: 64, memory: 512Gi}
      limits: {memory: 512Gi}
