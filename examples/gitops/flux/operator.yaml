apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: kubecollective, namespace: flux-system}
spec:
  url: https://git.example/ml/kubecollective.git
  ref: {branch: main}
  interval: 5m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: kubecollective, namespace: flux-system}
spec:
  interval: 10m
  releaseName: kubecollective
  targetNamespace: kubecollective-system
  install: {createNamespace: true}
  driftDetection: {mode: enabled}
  chart:
    spec:
      chart: charts/kubecollective
      sourceRef: {kind: GitRepository, name: kubecollective}
  values:
    image: {repository: registry.example/ml/kubecollective-operator}
    workerImage: registry.example/ml/kubecollective-worker:0.1.0-cpu
    gpuWorkerImage: registry.example/ml/kubecollective-worker:0.1.0-cuda
