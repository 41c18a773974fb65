namespace: training
resources: [../base]
images:
- {name: worker, newName: registry.example/ml/kubecollective-worker, newTag: 0.1.0-cpu}
patches:
# A JSON patch, because a merge patch would replace the whole list of roles.
- target: {kind: CollectiveGroup, name: shared}
  patch: |
    - {op: replace, path: /spec/workers/0/replicas, value: 4}
