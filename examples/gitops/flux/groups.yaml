apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: groups, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: kubecollective}
  path: examples/gitops/groups/production
  interval: 10m
  retryInterval: 1m # the first attempt may come before the CRD
  prune: true
  wait: true # healthy only when every group's ranks are verified
  timeout: 16m # a little over timeouts.provisioningSeconds
